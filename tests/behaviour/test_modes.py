"""When a fan-out succeeds and fails. Items are scripts: see `common.scripted`."""

import asyncio

import pytest

from django_queuety import ForEachMode, PermanentError, current_job, retry_workflow, workflow
from django_queuety.testing.inline import InlineWorker
from tests.behaviour.common import (
    counts,
    echo,
    fan_out,
    finished,
    nothing,
    outputs,
    run_items,
    scripted,
    scripted_async,
    statuses,
)

pytestmark = pytest.mark.django_db

FIRST = {"mode": ForEachMode.FIRST_SUCCESS}
TWO = {"mode": "quorum", "quorum": 2}


@pytest.mark.parametrize("branch", [scripted, scripted_async])
@pytest.mark.parametrize(
    ("options", "script", "expected", "started"),
    [
        ({}, "", ("completed", 0, 0), 0),
        ({}, "s", ("completed", 1, 0), 1),
        ({}, "ss", ("completed", 2, 0), 2),
        ({}, "sps", ("failed", 1, 1), 2),
        ({"fail_fast": False}, "spsp", ("failed", 2, 2), 4),
        ({"max_failures": 1}, "sps", ("completed", 2, 1), 3),
        ({"max_failures": 1}, "ppss", ("failed", 0, 2), 2),
        ({"max_failures": 1, "fail_fast": False}, "ppss", ("failed", 2, 2), 4),
        ({"max_failures": 5}, "pp", ("completed", 0, 2), 2),
        ({"max_failures": "25%"}, "psss", ("completed", 3, 1), 4),
        ({"max_failures": "49.9%"}, "ppss", ("failed", 0, 2), 2),
        ({"max_failures": "100%"}, "pp", ("completed", 0, 2), 2),
        (FIRST, "", ("failed", 0, 0), 0),
        (FIRST, "s", ("completed", 1, 0), 1),
        (FIRST, "ss", ("completed", 1, 0), 1),
        (FIRST, "ppss", ("completed", 1, 2), 3),
        (FIRST, "pp", ("failed", 0, 2), 2),
        (TWO, "", ("failed", 0, 0), 0),
        (TWO, "s", ("failed", 0, 0), 0),
        (TWO, "ss", ("completed", 2, 0), 2),
        (TWO, "spss", ("completed", 2, 1), 3),
        (TWO, "pps", ("failed", 0, 2), 2),
    ],
)
def test_the_completion_rule(calls, branch, options, script, expected, started):
    run = run_items(list(script), branch, concurrency=1, **options)
    assert counts(run) == expected
    assert calls == [(index, 1) for index in range(started)]
    assert run.state["out"]["settled"] is (run.status == "completed")
    assert type(run.state["out"]["results"]) is list
    assert bool(run.error) is (run.status == "failed")


def test_two_empty_fan_outs_in_a_row(handler):
    @handler
    def count(state, for_each):
        return {"count": for_each["total"]}

    flow = fan_out().for_each("items", echo, "more", reducer_class=count).then(nothing)
    run = finished(flow.dispatch({"items": []}))
    assert (run.status, run.state["count"], run.state["more"]["winner"], run.steps.count()) == ("completed", 0, None, 3)


@pytest.mark.parametrize("options", [{}, TWO])
def test_a_branch_that_waits_for_another_attempt_has_not_failed(calls, options):
    assert counts(run_items(["ees", "s"], **options)) == ("completed", 2, 0)
    assert sorted(calls) == [(0, 1), (0, 2), (0, 3), (1, 1)]


def test_a_branch_that_reports_twice_does_not_stand_in_for_one_that_is_held(handler, monkeypatch):
    report = InlineWorker._report
    monkeypatch.setattr(InlineWorker, "_report", lambda *arguments: [report(*arguments) for _ in range(2)])

    @handler
    async def branch(state, item, index):
        while not (step := await run.steps.aget()).succeeded and item == "held":
            await asyncio.sleep(0.005)
        return [step.status, step.succeeded]

    run = fan_out(branch).dispatch({"items": ["twice", "held"]})
    assert counts(finished(run)) == ("completed", 2, 0)
    assert outputs(run.state["out"])[1] == ["running", 1]


def test_an_early_success_supersedes_those_that_wait(calls):
    run = run_items(["e", "p", "s", "s"], **FIRST)
    assert statuses(run) == ["superseded", "failed", "succeeded", "superseded"]
    assert calls == [(0, 1), (1, 1), (2, 1)]
    assert run.state["out"]["winner"]["index"] == 2


def test_a_wide_race_makes_no_row_for_a_branch_that_never_started():
    run = run_items(range(50_000), echo, **FIRST)
    assert (counts(run), run.state["out"]["total"], statuses(run)) == (("completed", 1, 0), 50_000, ["succeeded"])


def test_async_losers_are_cancelled_and_their_late_results_change_nothing(handler):
    cancelled = []

    @handler
    async def branch(state, item, index):
        try:
            await asyncio.sleep(item)
        except asyncio.CancelledError:
            cancelled.append((index, current_job.cancelled))
        return index

    run = run_items([3600, 0, 3600, 0], branch, **TWO)
    assert sorted(cancelled) == [(0, True), (2, True)]
    assert outputs(run.state["out"]) == [1, 3]
    assert statuses(run) == ["superseded", "succeeded"] * 2


def test_after_a_failure_running_branches_finish_and_waiting_ones_stop(handler):
    seen = []

    @handler
    async def branch(state, item, index):
        seen.append(item)
        if seen.count(item) > 1 or item == "waits":
            return item
        if item == "fails":
            raise PermanentError
        while (await run.steps.aget()).status != "failed":
            await asyncio.sleep(0.005)
        if item == "stumbles":
            raise ValueError
        return item

    run = fan_out(branch, concurrency=3).dispatch({"items": ["fails", "finishes", "stumbles", "waits"]})
    assert statuses(finished(run)) == ["failed", "succeeded", "pending", "pending"]
    assert (counts(run), len(seen)) == (("failed", 1, 1), 3)
    assert counts(finished(retry_workflow(run))) == ("completed", 4, 0)
    assert sorted(seen[3:]) == ["fails", "stumbles", "waits"]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("state", "found"),
    [
        ({"other": 1}, "is missing. The state has 'other'"),
        ({"items": None}, "is None"),
        ({"items": "abc"}, "is a str"),
        ({"items": 3}, "is an int"),
        ({"items": {"a": [1]}}, "is a dict"),
        ({"items": {1: 2}}, "is a dict"),
    ],
)
def test_items_that_are_no_list_fail_the_run(calls, first, state, found):
    flow = fan_out() if first else workflow("w").then(nothing).for_each("items", scripted)
    run = finished(flow.dispatch(state))
    assert (run.status, calls) == ("failed", [])
    assert "state['items']" in run.error and found in run.error

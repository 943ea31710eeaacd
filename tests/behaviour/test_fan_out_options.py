"""Limits on a fan-out, alone and in pairs."""

import asyncio
from itertools import combinations, pairwise

import pytest

from django_queuety import PermanentError, RetryAfter, current_job, retry_workflow, workflow
from django_queuety.testing import drain
from tests.app.models import Account, Entry
from tests.behaviour.common import counts, echo, fan_out, finished, outputs, run_items, skipped, statuses
from tests.support import wait_until

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(("concurrency", "peak"), [(None, 10), (3, 3), (1, 1)])
def test_concurrency(handler, concurrency, peak):
    running, full = set(), asyncio.Event()

    @handler
    async def branch(state, item, index):
        running.add(index)
        seen = len(running)
        if seen == peak:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        running.remove(index)
        return seen

    assert max(outputs(run_items(range(10), branch, concurrency=concurrency).state["out"])) == peak


@pytest.fixture
def starts(handler):
    """Two handlers that note the minute in which they start. The item "wait" first asks for ten minutes."""
    minutes = []

    @handler
    def one(state, item, index):
        minutes.append(round(skipped() / 60))
        if item == "wait" and len(minutes) == 1:
            raise RetryAfter(600)

    @handler
    def other(state, item, index):
        one(state, item, index)

    return minutes, one, other


@pytest.mark.parametrize(("rate", "gap"), [("1/m", 1), ("20/h", 3)])
def test_a_rate_limit_paces_starts_evenly_over_runs(starts, rate, gap):
    minutes, one, _ = starts
    for _ in range(2):
        fan_out(one, rate_limit=rate).dispatch({"items": [0, 0]})
    drain()
    assert [after - before for before, after in pairwise(minutes)] == [gap] * 3


@pytest.mark.parametrize(("rate_key", "expected"), [(None, [0, 0, 1, 1]), ("shared", [0, 1, 2, 3])])
def test_the_rate_key_is_the_handlers_path_unless_given(starts, rate_key, expected):
    minutes, *branches = starts
    for branch in branches:
        fan_out(branch, rate_limit="1/m", rate_key=rate_key).dispatch({"items": [0, 0]})
    drain()
    assert minutes == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 10]),
        ({"rate_limit": "1/m"}, [0, 1, 10]),
        ({"rate_limit": "1/m", "rate_key": "api"}, [0, 10, 11]),
        ({"rate_key": "api"}, [0, 10, 10]),
    ],
)
def test_retry_after_holds_the_whole_key_only_where_one_was_given(starts, options, expected):
    minutes, one, _ = starts
    run_items(["wait", 0], one, **options)
    assert minutes == expected


def test_another_attempt_takes_a_turn_too(handler):
    minutes = []

    @handler
    def branch(state, item, index):
        minutes.append(round(skipped() / 60))
        raise ValueError

    run_items([0], branch, rate_limit="1/m", backoff=[0])
    assert minutes == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "status"),
    [({}, "failed"), ({"max_failures": 2}, "completed"), ({"mode": "quorum", "quorum": 2}, "failed")],
)
def test_a_deadline_fails_what_has_not_ended_and_the_mode_decides(options, status):
    run = run_items(["s", "w", "e"], deadline=100, backoff=[1000], **options)
    assert counts(run) == (status, 1, 2)
    assert [entry["error_type"] for entry in run.state["out"]["failures"]] == ["DeadlineExceeded"] * 2


def test_a_deadline_stops_running_branches(handler):
    @handler
    async def sleeps(state, item, index):
        await asyncio.sleep(3600)

    @handler
    def watches(state, item, index):
        return wait_until(lambda: current_job.cancelled)

    for branch in (sleeps, watches):
        run = run_items([0, 0], branch, deadline=0.1, concurrency=1)
        assert (counts(run), "DeadlineExceeded" in run.error) == (("failed", 0, 2), True)


def test_a_deadline_counts_from_the_steps_start_and_again_from_a_retry():
    run = fan_out(echo, deadline=150, rate_limit="1/m").dispatch({"items": range(4)}, delay=1000)
    assert statuses(finished(run)) == ["succeeded"] * 3 + ["failed"]
    assert outputs(finished(retry_workflow(run)).state["out"]) == [0, 1, 2, 3]


def test_a_deadline_fails_the_branches_of_a_wide_step_that_have_no_row():
    run = run_items(range(600), echo, deadline=90, rate_limit="1/m", max_failures="100%")
    assert counts(run) == ("completed", 2, 598)
    assert [entry["item"] for entry in run.state["out"]["failures"]] == list(range(2, 600))


def test_batches():
    items = [1, [2, 3], "a,\rb", None, {"k": [4, 5]}]
    aggregate = run_items(items, echo, batch_size=2).state["out"]
    assert (aggregate["total"], outputs(aggregate)) == (3, [items[:2], items[2:4], items[4:]])
    assert outputs(run_items([1], echo, batch_size=9).state["out"]) == [[1]]
    assert counts(run_items([], echo, batch_size=9)) == ("completed", 0, 0)
    assert counts(run_items(items, echo, batch_size=2, mode="quorum", quorum=4)) == ("failed", 0, 0)


OPTIONS = {
    "atomic": True,
    "batch_size": 2,
    "concurrency": 1,
    "deadline": 86_400,
    "fail_fast": False,
    "max_failures": 1,
    "rate_key": "api",
    "rate_limit": "1/m",
    "retry_on": ConnectionError,
    "stream_results": True,
    "timeout": 60,
}


@pytest.mark.parametrize("names", [*combinations(OPTIONS, 2), tuple(OPTIONS)], ids="+".join)
def test_options_go_together(handler, names):
    """Over a QuerySet, one branch is put off, one stumbles, and one fails until the run is retried."""
    troubles = {0: RetryAfter(30), 1: ConnectionError(), 2: PermanentError()}
    cleaned = []

    @handler
    def credit(state, item, index):
        ids = item if "batch_size" in names else [item]
        Entry.objects.bulk_create(Entry(account_id=pk, amount=1) for pk in ids)
        if index in troubles:
            raise troubles.pop(index)
        return ids

    @handler
    def total(state, for_each):
        return {"credited": [pk for ids in outputs(for_each) for pk in ids]}

    @handler
    def clean_up(state, error):
        cleaned.append(state["out"]["failed"])

    size = 2 if "batch_size" in names else 1
    ids = [account.pk for account in Account.objects.bulk_create(Account() for _ in range(4 * size))]
    flow = workflow("w").for_each("ids", credit, "out", reducer_class=total, **{name: OPTIONS[name] for name in names})
    run = finished(flow.on_failure(clean_up).dispatch({"ids": Account.objects.order_by("pk")}))
    if "max_failures" in names:
        del ids[2 * size : 3 * size]
    else:
        assert run.status == "failed" and ("fail_fast" not in names or run.state["out"]["succeeded"] == 3)
        finished(retry_workflow(run))
    assert (run.status, run.state["credited"]) == ("completed", ids)
    assert cleaned == ([] if "max_failures" in names else [1])
    if "atomic" in names:
        assert sorted(Entry.objects.values_list("account_id", flat=True)) == ids

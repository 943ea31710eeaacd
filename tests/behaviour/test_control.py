"""Retry, cancel, pause and resume."""

import asyncio

import pytest
from asgiref.sync import sync_to_async
from django.db import transaction

from django_queuety import (
    InvalidTransition,
    PermanentError,
    cancel_workflow,
    current_job,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    workflow,
)
from django_queuety.models import Job, Step, Workflow
from django_queuety.testing import drain
from tests.app.models import Account
from tests.behaviour.common import counts, errors, fan_out, finished, nothing, outputs, run_items, scripted, statuses

pytestmark = pytest.mark.django_db

ALLOWED = {
    retry_workflow: {"failed": "running"},
    cancel_workflow: {"running": "cancelled", "paused": "cancelled", "failed": "cancelled"},
    pause_workflow: {"running": "paused"},
    resume_workflow: {"paused": "running"},
}


def run_in(status):
    run = fan_out().dispatch({"items": ["p" if status == "failed" else "s"]})
    return {"running": lambda run: run, "paused": pause_workflow, "cancelled": cancel_workflow}.get(status, finished)(
        run
    )


def rows():
    return [list(manager.values()) for manager in (Workflow.objects, Step.every, Job.objects)]


@pytest.mark.parametrize("status", ["running", "paused", "completed", "failed", "cancelled"])
@pytest.mark.parametrize("operate", ALLOWED)
def test_each_operation_in_each_status(operate, status):
    run = run_in(status)
    if status in ALLOWED[operate]:
        assert operate(run) is run and run.status == ALLOWED[operate][status]
    else:
        before = rows()
        with pytest.raises(InvalidTransition, match=f"it is {status}"):
            operate(run)
        assert rows() == before


def test_operations_take_an_id_and_judge_the_stored_status():
    stale = run_in("running")
    assert pause_workflow(stale.pk).status == "paused"
    assert resume_workflow(stale).status == "running"
    assert cancel_workflow(str(stale.pk)).status == "cancelled"
    for missing in (stale.pk + 1, 10**30):
        with pytest.raises(Workflow.DoesNotExist):
            cancel_workflow(missing)
    for wrong in (None, True, "seven", 1.0):
        with pytest.raises(TypeError, match="run or its id"):
            cancel_workflow(wrong)


def test_an_operation_rolls_back_with_its_caller():
    run = run_in("running")
    with transaction.atomic():
        cancel_workflow(run.pk)
        transaction.set_rollback(True)
    assert finished(run).status == "completed"


def test_a_retry_runs_only_the_failures_and_keeps_their_history(calls):
    broken = [7, 50, 99]
    run = run_items(["eeees" if n in broken else "s" for n in range(100)], fail_fast=False)
    assert counts(run) == ("failed", 97, 3)
    kept, before = run.state["out"]["results"], len(calls)
    assert (retry_workflow(run).error, run.finished_at) == ("", None)
    assert counts(finished(run)) == ("completed", 100, 0)
    assert sorted(calls[before:]) == [(index, attempt) for index in broken for attempt in (1, 2)]
    assert [entry for entry in run.state["out"]["results"] if entry["index"] not in broken] == kept
    history = run.steps.get().jobs.get(index=7).attempts.all()
    assert [(attempt.number, attempt.error_message) for attempt in history] == [(n, "error 7") for n in (1, 2, 3, 1)]


@pytest.mark.parametrize("width", [5, 600])
def test_a_retry_runs_the_branches_that_never_started(calls, width):
    run = run_items(["s", "ps", *"s" * (width - 2)])
    assert counts(finished(retry_workflow(run))) == ("completed", width, 0)
    assert sorted(index for index, _ in calls) == [0, 1, *range(1, width)]


def test_a_retry_gives_a_waiting_branch_a_fresh_budget_too(calls):
    run = run_items(["ees", "ps"], max_attempts=2)
    assert counts(finished(retry_workflow(run))) == ("completed", 2, 0)


def test_a_retried_quorum_keeps_its_successes_and_its_winner(calls):
    run = run_items(["s", "ps", "ps"], mode="quorum", quorum=2)
    assert counts(run) == ("failed", 1, 2)
    assert counts(finished(retry_workflow(run))) == ("completed", 2, 0)
    assert (run.state["out"]["winner"]["index"], statuses(run)) == (0, ["succeeded", "succeeded", "superseded"])


def test_a_retry_uses_the_frozen_items(handler, calls):
    @handler
    def plan(state):
        return {"items": Account.objects.values_list("name", flat=True)}

    Account.objects.create(name="ps")
    run = finished(workflow("w").then(plan).for_each("items", scripted, "out").dispatch())
    Account.objects.update(name="p")
    Account.objects.create(name="s")
    assert [entry["item"] for entry in finished(retry_workflow(run)).state["out"]["results"]] == ["ps"]


def test_a_retry_does_not_start_a_running_branch_twice(handler):
    started = []

    @handler
    async def branch(state, item, index):
        started.append(item)
        if started == ["slow", "fails"]:
            raise PermanentError
        if item == "slow":
            while (await run.steps.aget()).status != "failed":
                await asyncio.sleep(0.005)
            await sync_to_async(retry_workflow)(run.pk)
            while len(started) < 3:
                await asyncio.sleep(0.005)

    run = fan_out(branch).dispatch({"items": ["slow", "fails"]})
    assert (counts(finished(run)), started) == (("completed", 2, 0), ["slow", "fails", "fails"])


@pytest.mark.parametrize(
    ("options", "state", "reason"),
    [
        ({}, {}, "is missing"),
        ({"mode": "quorum", "quorum": 2}, {"items": ["s"]}, "needs 2 to succeed"),
        ({"mode": "first_success"}, {"items": []}, "0 branches"),
    ],
)
def test_a_retry_that_no_job_could_help_says_why(options, state, reason):
    run = finished(fan_out(**options).dispatch(state))
    with pytest.raises(InvalidTransition, match=reason):
        retry_workflow(run)
    assert finished(run).status == "failed"


def test_a_retry_whose_unique_key_is_taken_says_so(calls):
    failed = finished(fan_out().dispatch({"items": ["ps"]}, unique_key="k"))
    holder = fan_out().dispatch({"items": []}, unique_key="k")
    with pytest.raises(InvalidTransition, match="unique_key"):
        retry_workflow(failed)
    assert (finished(holder).status, finished(failed).status) == ("completed", "failed")
    assert finished(retry_workflow(failed)).status == "completed"


@pytest.mark.parametrize("width", [3, 100_000])
def test_nothing_runs_after_a_cancel(handler, width):
    started = []

    @handler
    def branch(state, item, index):
        started.append(index)
        if index == 1:
            cancel_workflow(current_job.workflow_id)

    run = finished(fan_out(branch).then(nothing).dispatch({"items": range(width)}))
    assert (counts(run), started, run.steps.count()) == (("cancelled", 1, 0), [0, 1], 1)
    assert statuses(run)[:2] == ["succeeded", "cancelled"]


def test_a_cancel_stops_a_running_async_branch(handler):
    @handler
    async def branch(state, item, index):
        await sync_to_async(cancel_workflow)(current_job.workflow_id)
        await asyncio.sleep(3600)

    run = run_items([0], branch)
    assert (run.status, statuses(run), errors(run)) == ("cancelled", ["cancelled"], [])


@pytest.mark.parametrize("pause_at", [0, 2])
def test_a_pause_records_the_running_job_and_starts_no_other(handler, pause_at):
    @handler
    def branch(state, item, index):
        if index == pause_at:
            pause_workflow(current_job.workflow_id)
        return index

    run = finished(fan_out(branch).then(nothing).dispatch({"items": [0, 0, 0]}))
    assert counts(run) == ("paused", pause_at + 1, 0)
    assert drain() == 0
    resume_workflow(run)
    assert drain() == 3 - pause_at
    assert (finished(run).status, outputs(run.state["out"])) == ("completed", [0, 1, 2])

"""The job that runs when a run fails."""

import asyncio

import pytest

from django_queuety import PermanentError, cancel_workflow, current_job, retry_workflow, workflow
from tests.behaviour.common import counts, fan_out, finished, scripted

pytestmark = pytest.mark.django_db


@pytest.fixture
def seen():
    return []


@pytest.fixture
def note(handler, seen):
    @handler
    class Note:
        def handle(self, state, error):
            seen.append((state, error))
            return {"ignored": object(), "_next_step": "fan"}

    return Note


def test_it_runs_each_time_the_run_fails_and_changes_nothing(note, seen, calls):
    run = finished(fan_out().on_failure(note).dispatch({"items": ["s", "pps"]}))
    assert (run.status, list(run.state), run.steps.count()) == ("failed", ["items", "out"], 1)
    assert seen == [(run.state, run.error)]
    assert (finished(retry_workflow(run)).status, len(seen)) == ("failed", 2)
    assert (finished(retry_workflow(run)).status, len(seen)) == ("completed", 2)


def test_it_runs_for_a_failure_that_no_job_caused(note, seen):
    run = finished(workflow("w").on_failure(note).for_each("missing", scripted).dispatch())
    assert [error for _, error in seen] == [run.error]


def test_it_does_not_run_for_a_cancel(note, seen):
    finished(cancel_workflow(fan_out().on_failure(note).dispatch({"items": ["p"]})))
    assert seen == []


def test_it_has_its_own_attempts_and_its_failure_leaves_the_runs_error(handler, seen, calls):
    @handler
    async def fragile(state, error):
        seen.append(current_job.attempt)
        raise KeyError

    run = finished(fan_out(max_attempts=1).on_failure(fragile, max_attempts=4).dispatch({"items": ["es"]}))
    assert seen == [1, 2, 3, 4] and run.error.endswith("ValueError: error 0")
    assert finished(retry_workflow(run)).status == "completed"


def test_it_waits_for_the_branches_that_are_still_running(handler, note, seen):
    @handler
    async def branch(state, item, index):
        if index:
            raise PermanentError
        while (await run.steps.aget()).status != "failed":
            await asyncio.sleep(0.005)
        return len(seen)

    run = fan_out(branch).on_failure(note).dispatch({"items": [0, 0]})
    assert counts(finished(run)) == ("failed", 1, 1)
    [(state, _)] = seen
    assert state["out"]["winner"]["output"] == 0


def test_a_retry_waits_for_it(handler, seen, calls):
    @handler
    def retry_and_stumble(state, error):
        seen.append(len(calls))
        if current_job.attempt == 1:
            retry_workflow(current_job.workflow_id)
            raise ValueError

    run = finished(fan_out().on_failure(retry_and_stumble).dispatch({"items": ["ps"]}))
    assert (run.status, seen) == ("completed", [1, 1])

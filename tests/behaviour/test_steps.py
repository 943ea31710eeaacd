"""`then`, `parallel`, jumps, and what a handler is told."""

import asyncio

import pytest

from django_queuety import PermanentError, QueuetyError, current_job, retry_workflow, workflow
from tests.behaviour.common import echo, errors, fan_out, finished, nothing, outputs, run_items

pytestmark = pytest.mark.django_db


def test_then_merges_its_output_and_nothing_else(handler):
    @handler
    def first(state):
        return {"a": state["a"] + 1, "b": [1]}

    @handler
    async def meddle(state):
        state["b"].append(2)
        del state["a"]

    run = finished(workflow("w").then(first).then(meddle).then(first).dispatch({"kept": 0, "a": 1}))
    assert (run.status, run.error, run.state) == ("completed", "", {"kept": 0, "a": 3, "b": [1]})


@pytest.mark.parametrize("value", [[], 0, "done", False])
def test_then_must_return_a_dict_or_none(handler, value):
    @handler
    def wrong(state):
        return value

    run = finished(workflow("w").then(wrong).dispatch())
    assert f"must be a dict, not {type(value).__name__}" in run.error
    assert errors(run) == ["SerializationError"]


def test_a_class_gets_a_new_instance_for_each_call(handler):
    @handler
    class Counting:
        calls = 0

        async def handle_item(self, state, item, index):
            self.calls += 1
            return self.calls

    assert outputs(run_items([0, 0, 0], Counting).state["out"]) == [1, 1, 1]


def test_parallel_outputs_merge_in_list_order(handler):
    @handler
    def late(state):
        if current_job.attempt == 1:
            raise ValueError
        return {"who": "late", "late": True}

    @handler
    async def early(state):
        return {"who": state["who"], "early": True}

    run = finished(workflow("w").parallel([late, early, nothing]).dispatch({"who": "nobody"}))
    assert run.state == {"who": "nobody", "late": True, "early": True}
    assert [job.status for job in run.steps.get().jobs.all()] == ["succeeded"] * 3


@pytest.mark.parametrize(("fail_fast", "before"), [(True, ["broken"]), (False, ["broken", "sound"])])
def test_parallel_fails_and_retries_as_all_does(handler, fail_fast, before):
    seen = []

    @handler
    def broken(state):
        seen.append("broken")
        if seen.count("broken") == 1:
            raise PermanentError("not yet")
        return {"a": 1}

    @handler
    def sound(state):
        seen.append("sound")
        return {"b": 2}

    run = finished(workflow("w").parallel([broken, sound], fail_fast=fail_fast).dispatch())
    assert (run.status, run.state, seen) == ("failed", {}, before)
    assert finished(retry_workflow(run)).state == {"a": 1, "b": 2}
    assert seen.count("sound") == 1


def test_a_jump_forwards_goes_on_in_order_from_there(handler):
    @handler
    def jump(state):
        return {"_next_step": "c", "jumped": True}

    run = finished(workflow("w").then(jump).then(nothing, "b").then(nothing, "c").then(nothing, "d").dispatch())
    assert [step.name for step in run.steps.all()] == ["jump", "c", "d"]
    assert run.state == {"jumped": True}
    assert run.steps.first().jobs.get().output["jumped"]


@pytest.mark.parametrize("width", [2, 120])
def test_a_reducer_jumps_back_and_each_visit_starts_fresh(handler, width):
    keys = []

    @handler
    def branch(state, item, index):
        keys.append(current_job.idempotency_key)
        assert current_job.attempt == 1 and "_next_step" not in state
        return item

    @handler
    def again(state, for_each):
        items = [item + 1 for item in outputs(for_each)]
        return {**state, "items": items, "_next_step": "fan" if items[0] < 3 else None}

    run = finished(fan_out(branch, reducer_class=again).dispatch({"items": [0] * width}))
    assert (run.status, list(run.state), outputs(run.state["out"])) == ("completed", ["items", "out"], [2] * width)
    assert [step.succeeded for step in run.steps.all()] == [width] * 3
    assert len(set(keys)) == 3 * width


@pytest.mark.parametrize("target", ["nowhere", 0, ["jump"], ""])
def test_a_jump_to_no_step_fails_for_good(handler, target):
    @handler
    def jump(state):
        return {"_next_step": target, "stored": True}

    run = finished(workflow("w").then(jump).dispatch())
    assert (run.status, run.state, len(errors(run))) == ("failed", {}, 1)
    assert f"names no step: {target!r}" in run.error


def test_a_parallel_handler_cannot_jump(handler):
    @handler
    def jump(state):
        return {"_next_step": "end"}

    run = finished(workflow("w").parallel([jump]).then(nothing, "end").dispatch())
    assert "cannot return '_next_step'" in run.error and len(errors(run)) == 1


def test_a_branch_output_is_only_data():
    run = finished(fan_out(echo).then(nothing).dispatch({"items": [{"_next_step": "fan"}]}))
    assert (run.steps.count(), outputs(run.state["out"])) == (2, [{"_next_step": "fan"}])


def test_current_job_through_attempts_and_a_retry(handler):
    seen = []

    @handler
    def branch(state, item, index):
        job = current_job
        seen.append((job.workflow_id, job.step, job.index, job.attempt, job.cancelled, job.idempotency_key))
        raise ValueError

    run = run_items([0], branch, max_attempts=2)
    finished(retry_workflow(run))
    key = seen[0][-1]
    assert seen == [(run.pk, "fan", 0, attempt, False, key) for attempt in (1, 2, 1, 2)]
    run_items([0], branch, max_attempts=1)
    assert seen[-1][-1] != key


def test_async_branches_each_see_their_own_job(handler):
    @handler
    async def branch(state, item, index):
        await asyncio.sleep(0)
        return current_job.index

    assert outputs(run_items([0] * 5, branch).state["out"]) == [0, 1, 2, 3, 4]


def test_current_job_outside_a_handler():
    run_items([1], echo)
    assert not current_job
    with pytest.raises(QueuetyError, match="inside a handler"):
        _ = current_job.attempt

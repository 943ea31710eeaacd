"""Undoing the steps of a cancelled or failed run, and the losers of a race."""

import asyncio
import logging

import pytest

from django_queuety import (
    InvalidTransition,
    PermanentError,
    RetryAfter,
    approve_workflow,
    cancel_workflow,
    current_job,
    pause_workflow,
    reject_workflow,
    resume_workflow,
    retry_workflow,
    send_event,
    workflow,
)
from django_queuety.models import Step
from django_queuety.runner import failure_log
from tests.app.models import Account
from tests.behaviour.common import UNUSUAL_VALUES, echo, finished, nothing, skipped, timed_out
from tests.behaviour.journal import (
    BROKEN,
    JOURNAL,
    UNDONE_OUTPUTS,
    alert,
    chain,
    child_statuses,
    children,
    empty_journal,  # noqa: F401
    in_both_styles,
    mend,
    over,
    statuses_of,
    taken,
    undo,
    undo_item,
    work,
    work_item,
)

pytestmark = pytest.mark.django_db

ITEMS = {"items": ["a", "b", "c"]}


def stopped(flow, state=None, **options):
    """A run that has got as far as it can, and at best waits for the event "go" after its last step."""
    run = finished(flow.wait_for_event("go").dispatch(state, **options))
    taken()
    return run


def cancelled(flow, state=None):
    return finished(cancel_workflow(stopped(flow, state)))


def undos():
    return [entry.removeprefix("undo ") for entry in taken() if entry.startswith("undo ")]


def fan(handler=work_item, undo=undo_item, **options):
    return workflow("w").for_each("items", handler, "out", name="fan", undo=undo, **options)


# A run that is undone as a whole.


@in_both_styles
def test_a_cancel_undoes_the_visits_newest_first(style):
    flow = (
        workflow("w")
        .then(style.work, "first", undo=style.undo)
        .then(style.work, "has none")
        .for_each("items", style.work_item, name="fan", undo=style.undo_item)
        .then(style.work, "last", undo=style.undo)
    )
    run = stopped(flow, {"items": ["a", "b"]})
    assert run.undo_status is None
    assert (cancel_workflow(run).status, run.undo_status) == ("cancelled", "running")
    assert (finished(run).status, run.undo_status) == ("cancelled", "done")
    first, *middle, last = undos()
    assert (first, sorted(middle), last) == ("last", ["fan:a", "fan:b"], "first")
    assert UNDONE_OUTPUTS == {"first": {"first": "first"}, "fan:a": "fan:a", "fan:b": "fan:b", "last": {"last": "last"}}
    assert [step.name for step in run.steps.all()] == ["first", "has none", "fan", "last", "go"]


def test_a_run_that_completes_or_never_started_undoes_nothing():
    flow = chain("w", "a", undo=undo)
    unstarted, done = cancel_workflow(flow.dispatch()), finished(flow.dispatch())
    assert (done.undo_status, taken()) == (None, ["a"])
    assert finished(unstarted).undo_status in (None, "done")


def test_an_undo_gets_the_latest_state_and_its_own_visits_item_and_output(handler):
    @handler
    def advance(state):
        n = state["n"] + 1
        return {"n": n, "items": [f"item {n}"], "large": str(n) * 2000, "_next_step": "fan" if n < 12 else None}

    @handler
    def retreat(state, output):
        JOURNAL.append((state["n"], output["n"], sorted(output)))

    @handler
    def put_back(state, item, index, output):
        JOURNAL.append((state["n"], item, index, output))

    run = cancelled(fan(undo=put_back).then(advance, undo=retreat), {"n": 0, "items": ["item 0"]})
    visits = [[(12, n + 1, ["items", "large", "n"]), (12, f"item {n}", 0, f"fan:item {n}")] for n in range(12)]
    assert (run.undo_status, JOURNAL) == ("done", [entry for pair in reversed(visits) for entry in pair])


def test_an_undo_gets_all_that_its_handler_returned_even_what_the_state_had_already(handler):
    @handler
    def book(state):
        return {"hotel": "Ritz", "booking": 7}

    cancelled(workflow("w").then(book, undo=undo), {"hotel": "Ritz"})
    assert UNDONE_OUTPUTS == {"book": {"hotel": "Ritz", "booking": 7}}


def test_an_undo_gets_an_output_that_holds_an_aggregate(handler):
    @handler
    def hand_back(state):
        return {**state, "copy": state["out"]}

    run = cancelled(fan(echo, None).then(hand_back, undo=undo), {"items": [0] * 150})
    assert (run.undo_status, UNDONE_OUTPUTS["hand_back"]["copy"]["total"]) == ("done", 150)


def test_a_handler_that_returned_nothing_is_undone_with_none():
    cancelled(workflow("w").then(nothing, undo=undo))
    assert UNDONE_OUTPUTS == {"nothing": None}


def test_unusual_items_and_outputs_reach_the_undo_unchanged(handler):
    @handler
    def put_back(state, item, index, output):
        JOURNAL.append((index, item, output))
        return object()

    assert cancelled(fan(echo, put_back), {"items": UNUSUAL_VALUES}).undo_status == "done"
    assert sorted(JOURNAL) == [(index, value, value) for index, value in enumerate(UNUSUAL_VALUES)]


def test_an_undo_changes_no_state_and_cannot_jump(handler):
    @handler
    def meddle(state, output):
        state["a"] = 1
        return {"b": 2, "_next_step": "a"}

    run = cancelled(workflow("w").then(work, "a", undo=meddle))
    assert (run.state, run.undo_status, taken()) == ({"a": "a"}, "done", [])


def test_one_class_can_be_handler_and_undo(handler):
    @handler
    class Both:
        def handle(self, state):
            return {"items": [1]}

        async def undo(self, state, output):
            JOURNAL.append(output)

        async def handle_item(self, state, item, index):
            return "made"

        def undo_item(self, state, item, index, output):
            JOURNAL.append(output)

    cancelled(workflow("w").then(Both, undo=Both).for_each("items", Both, undo=Both))
    assert JOURNAL == ["made", {"items": [1]}]


def test_undoes_key_is_the_key_of_the_job_being_undone(handler):
    @handler
    def make(state, item=None, index=None):
        assert current_job.undoes_key is None
        return {"key": current_job.idempotency_key, "index": current_job.index}

    @handler
    def unmake(state, *arguments):
        assert arguments[-1] == {"key": current_job.undoes_key, "index": current_job.index}
        JOURNAL.extend([current_job.undoes_key, current_job.idempotency_key])

    assert cancelled(fan(make, unmake).then(make, undo=unmake), {"items": [0, 0]}).undo_status == "done"
    assert len(set(JOURNAL)) == 6


def test_batches_streams_and_a_reducer_are_undone_by_branch(handler):
    @handler
    def gather(state, for_each):
        return {"items": None}

    cancelled(fan(batch_size=2, stream_results=True, reducer_class=gather), {"items": [1, 2, 3]})
    assert sorted(undos()) == ["fan:[1, 2]", "fan:[3]"]


def test_a_wide_fan_out_is_undone_once_for_each_branch(monkeypatch):
    monkeypatch.setattr("django_queuety.engine.undo._SLICE", 250)  # So that it takes several undo steps.
    items = list(range(600))
    assert cancelled(fan(stream_results=True), {"items": items}).undo_status == "done"
    assert sorted(undos()) == sorted(f"fan:{item}" for item in items)


@pytest.mark.parametrize(("options", "at_once"), [({}, 4), ({"concurrency": 2}, 2)])
def test_the_branches_of_a_fan_out_are_undone_side_by_side_within_its_concurrency(handler, options, at_once):
    inside = []

    @handler
    async def put_back(state, item, index, output):
        inside.append(index)
        while len(JOURNAL) < at_once and len(inside) < at_once:
            await asyncio.sleep(0.005)
        JOURNAL.append(len(inside))
        await asyncio.sleep(0.02)
        inside.remove(index)

    cancelled(fan(undo=put_back, **options), {"items": [0] * 4})
    assert (len(JOURNAL), max(JOURNAL)) == (4, at_once)


def test_undos_take_the_steps_queue_priority_and_rate_limit(handler):
    @handler
    def put_back(state, item, index, output):
        JOURNAL.append(skipped())

    run = cancelled(fan(undo=put_back, queue="slow", priority=3, rate_limit="1/h"), {"items": [0] * 3})
    step = Step.every.get(workflow=run, kind="undo_each")
    assert (step.queue, step.priority) == ("slow", 3)
    assert JOURNAL[2] - JOURNAL[0] == pytest.approx(7200, abs=30)


def test_an_undo_has_its_own_attempts_and_config(handler):
    @handler
    class Stubborn:
        def config(self):
            return {"max_attempts": 4}

        def undo(self, state, output):
            JOURNAL.append(current_job.attempt)
            raise RetryAfter(60) if len(JOURNAL) == 1 else ValueError

    run = cancelled(workflow("w").then(work, undo=Stubborn, max_attempts=1, retry_on=KeyError))
    assert (run.undo_status, JOURNAL) == ("failed", [1, 1, 2, 3, 4])


def test_failure_alone_undoes_nothing_and_a_cancel_from_failed_does():
    BROKEN.add("fan:b")
    run = stopped(chain("w", "first", undo=undo).for_each("items", work_item, name="fan", undo=undo_item), ITEMS)
    assert (run.status, run.undo_status, UNDONE_OUTPUTS) == ("failed", None, {})
    finished(cancel_workflow(run))
    assert UNDONE_OUTPUTS == {"fan:a": "fan:a", "fan:b": None, "first": {"first": "first"}}


def test_a_branch_that_ran_many_times_is_undone_once_with_its_last_output():
    BROKEN.add("fan:b")
    run = finished(retry_workflow(stopped(fan(), ITEMS)))
    mend()
    finished(cancel_workflow(finished(retry_workflow(run))))
    assert (sorted(undos()), UNDONE_OUTPUTS["fan:b"]) == (["fan:a", "fan:b", "fan:c"], "fan:b")


def test_a_failed_branch_is_undone_though_its_retry_had_not_started():
    BROKEN.add("fan:b")
    finished(cancel_workflow(retry_workflow(stopped(fan(), ITEMS))))
    assert sorted(taken()) == ["undo fan:a", "undo fan:b"]


def test_tolerated_failures_are_undone_only_with_the_run():
    BROKEN.add("fan:b")
    run = stopped(fan(max_failures=1), ITEMS)
    assert (run.undo_status, UNDONE_OUTPUTS) == (None, {})
    finished(cancel_workflow(run))
    assert sorted(undos()) == ["fan:a", "fan:b", "fan:c"]


@pytest.mark.parametrize("error", [ValueError(), RetryAfter(60)])
def test_a_branch_that_waits_to_run_again_is_undone(handler, error):
    @handler
    def stumble(state):
        workflow("operator").then(cancel).dispatch({"run": current_job.workflow_id})
        raise error

    @handler
    def cancel(state):
        cancel_workflow(state["run"])

    run = finished(workflow("w").then(stumble, undo=undo).dispatch())
    assert (run.status, UNDONE_OUTPUTS) == ("cancelled", {"stumble": None})


def test_a_result_that_came_too_late_to_count_is_kept_for_its_undo(handler):
    @handler
    def cancel_midway(state):
        cancel_workflow(current_job.workflow_id)
        return {"booking": 7}

    run = finished(workflow("w").then(cancel_midway, undo=undo).dispatch())
    assert (run.state, run.undo_status, UNDONE_OUTPUTS) == ({}, "done", {"cancel_midway": {"booking": 7}})


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
def test_a_branch_that_ran_out_of_time_is_undone_with_its_late_result(handler, limit):
    @handler
    def dawdle(state, item, index):
        asyncio.run(asyncio.sleep(0.4))
        return "late"

    run = cancelled(fan(dawdle, max_attempts=1, **{limit: 0.3}), {"items": ["a"]})
    assert (run.undo_status, UNDONE_OUTPUTS) == ("done", {"fan:a": "late"})


def test_a_branch_whose_output_could_not_be_stored_is_undone(handler):
    @handler
    def unstorable(state):
        return {"a": object()}

    cancelled(workflow("w").then(unstorable, undo=undo))
    assert UNDONE_OUTPUTS == {"unstorable": None}


def test_an_atomic_job_is_undone_only_if_it_committed(handler):
    @handler
    def open_account(state, item, index):
        Account.objects.create(name=item)
        return work_item(state, item, index)

    BROKEN.add("fan:b")
    cancelled(fan(open_account, atomic=True, fail_fast=False), ITEMS)
    assert sorted(undos()) == ["fan:a", "fan:c"]


def test_an_undo_can_be_atomic(handler):
    @handler
    class Refund:
        def config(self):
            return {"atomic": True}

        def undo_item(self, state, item, index, output):
            Account.objects.create(name=item)
            if current_job.attempt == 1:
                raise ValueError

    assert cancelled(fan(undo=Refund), ITEMS).undo_status == "done"
    assert sorted(Account.objects.values_list("name", flat=True)) == ITEMS["items"]


def test_a_paused_run_and_a_rejected_one_are_undone_too():
    flow = chain("w", "a", undo=undo).wait_for_approval("review")
    paused, rejected = pause_workflow(stopped(flow)), stopped(flow)
    assert finished(cancel_workflow(paused)).undo_status == finished(reject_workflow(rejected)).undo_status == "done"
    assert taken() == ["undo a", "undo a"]


# undo_on_failure.


def undone_on_failure(*steps, name="w"):
    flow = workflow(name, undo_on_failure=True)
    for step in steps:
        flow = flow.then(work, step, undo=undo)
    return flow


def test_undo_on_failure_undoes_after_on_failure_and_the_run_is_never_retried_forwards():
    BROKEN.add("b")
    run = finished(undone_on_failure("a", "b", "c").on_failure(alert).dispatch())
    assert (run.status, run.undo_status, taken()) == ("failed", "done", ["a", "b", "on_failure", "undo b", "undo a"])
    with pytest.raises(InvalidTransition, match="undone"):
        retry_workflow(run)
    assert (finished(cancel_workflow(run)).status, run.undo_status, taken()) == ("cancelled", "done", [])


@pytest.mark.parametrize(
    "end",
    [
        lambda flow: flow.for_each("absent", work_item, undo=undo_item),
        lambda flow: flow.wait_for_event("never", timeout=0.001),
        lambda flow: flow.then(chain("child", "broken")),
        lambda flow: flow.parallel([work], name="broken"),
    ],
    ids=["no items", "timeout", "child", "parallel"],
)
def test_undo_on_failure_follows_every_kind_of_failure(end):
    BROKEN.add("broken")
    run = timed_out(end(undone_on_failure("a")).dispatch())
    assert (run.status, run.undo_status, undos()) == ("failed", "done", ["a"])


def test_an_undo_that_fails_after_a_failure_is_retried_without_going_forwards():
    BROKEN.update({"b", "undo a"})
    run = finished(undone_on_failure("a", "b").wait_for_event("go").dispatch())
    with pytest.raises(InvalidTransition):
        send_event(run, "go")
    mend()
    assert (finished(retry_workflow(run)).status, run.undo_status, taken()) == ("failed", "done", ["undo a"])


# Undos that fail.


def test_an_undo_that_fails_for_good_stops_the_earlier_ones_until_it_is_retried(caplog):
    failure_log.forget()
    BROKEN.add("undo fan:a")
    flow = chain("w", "first", undo=undo).for_each("items", work_item, name="fan", undo=undo_item)
    run = cancelled(flow.then(work, "last", undo=undo), ITEMS)
    assert (run.status, run.undo_status, undos()) == ("cancelled", "failed", ["last", "fan:a", "fan:b", "fan:c"])
    [logged] = [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]
    assert "undo_item" in logged and "undo fan:a is broken" in logged
    assert (finished(retry_workflow(run)).undo_status, taken()) == ("failed", ["undo fan:a"])
    mend()
    assert retry_workflow(run).undo_status == "running"
    assert (finished(run).status, run.undo_status, taken()) == ("cancelled", "done", ["undo fan:a", "undo first"])
    with pytest.raises(InvalidTransition):
        retry_workflow(run)


def test_a_failed_undo_calls_no_on_failure_and_sends_no_signal(signal_log):
    BROKEN.add("undo a")
    run = cancelled(chain("w", "a", undo=undo).on_failure(alert))
    assert (run.error, taken(), [each.signal for each in signal_log.all()]) == ("", ["undo a"], ["workflow_cancelled"])


def test_a_dispatch_with_the_unique_key_of_a_run_being_undone_starts_once_that_has_ended(handler):
    @handler
    def slow_undo(state, output):
        if not JOURNAL:
            JOURNAL.append("put off")
            raise RetryAfter(60)
        undo(state, output)

    flow = workflow("w").then(work, "a", undo=slow_undo)
    old = cancel_workflow(stopped(flow, unique_key=1))
    new = flow.dispatch(unique_key=1)
    assert new != old and flow.dispatch(unique_key=1) == new
    assert (finished(new).status, taken()) == ("completed", ["put off", "undo a", "a"])


def test_a_new_definition_with_no_undo_waits_for_the_old_runs_undo_too():
    cancel_workflow(stopped(chain("w", "a", "b", undo=undo), unique_key=1))
    finished(chain("w", "new").dispatch(unique_key=1))
    assert taken() == ["undo b", "undo a", "new"]


def test_an_undo_that_has_failed_holds_no_unique_key():
    BROKEN.add("undo a")
    flow = chain("w", "a", undo=undo)
    cancel_workflow(stopped(flow, unique_key=1))
    assert (finished(flow.dispatch(unique_key=1)).status, taken()) == ("completed", ["undo a", "a"])


def test_a_run_with_a_free_unique_key_can_be_decided_at_once():
    flow = workflow("w").wait_for_approval("review").then(work, "a", undo=undo)
    assert finished(approve_workflow(flow.dispatch(unique_key=1))).status == "completed"


# Races.


def race(**options):
    """With `concurrency=1` and "fan:a" broken, "b" wins and "c" never starts."""
    BROKEN.add("fan:a")
    return fan(**{"mode": "first_success", "concurrency": 1} | options)


@in_both_styles
def test_the_losers_that_started_are_undone_while_the_run_goes_on(style):
    run = finished(race(handler=style.work_item, undo=style.undo_item).wait_for_event("go").dispatch(ITEMS))
    assert (run.status, run.undo_status, UNDONE_OUTPUTS) == ("running", "done", {"fan:a": None})
    assert send_event(run, "go")
    assert (finished(run).status, undos()) == ("completed", ["fan:a"])


@pytest.mark.parametrize(("options", "kept"), [({"mode": "first_success"}, 1), ({"mode": "quorum", "quorum": 2}, 2)])
def test_book_three_hotels_and_keep_the_first(handler, options, kept):
    booked = set()

    @handler
    async def book(state, item, index):
        booked.add(item)
        while len(JOURNAL) + len(booked) < 3:
            await asyncio.sleep(0)
        return f"booking {item}"

    @handler
    def unbook(state, item, index, output):
        JOURNAL.append(item)
        booked.remove(item)

    run = finished(fan(book, unbook, **options).dispatch(ITEMS))
    assert (run.status, run.undo_status, len(booked)) == ("completed", "done", kept)
    assert booked == {entry["item"] for entry in run.state["out"]["results"]}


def test_a_later_cancel_undoes_the_winner_and_no_loser_again():
    finished(cancel_workflow(finished(race().wait_for_event("go").dispatch(ITEMS))))
    assert undos() == ["fan:a", "fan:b"]


def test_a_race_that_was_lost_is_undone_only_with_the_run():
    BROKEN.update({"fan:b", "fan:c"})
    run = stopped(race(), ITEMS)
    assert (run.status, UNDONE_OUTPUTS) == ("failed", {})
    finished(cancel_workflow(run))
    assert sorted(undos()) == ["fan:a", "fan:b", "fan:c"]


def test_the_losers_of_an_atomic_race_are_not_undone():
    assert (finished(race(atomic=True).dispatch(ITEMS)).status, undos()) == ("completed", [])


def test_a_losers_failed_undo_blocks_neither_completion_nor_a_retry():
    BROKEN.update({"undo fan:a", "after"})
    run = finished(race().then(work, "after").dispatch(ITEMS))
    assert (run.status, run.undo_status) == ("failed", "failed")
    BROKEN.remove("after")
    assert (finished(retry_workflow(run)).status, run.undo_status) == ("completed", "failed")
    mend()
    assert (finished(retry_workflow(run)).status, run.undo_status, taken()) == ("completed", "done", ["undo fan:a"])


@pytest.mark.parametrize("status", ["running", "paused"])
def test_a_losers_failed_undo_is_retried_in_a_live_run(status):
    flow = race()
    BROKEN.add("undo fan:a")
    run = stopped(flow, ITEMS)
    mend()
    finished(retry_workflow(pause_workflow(run) if status == "paused" else run))
    assert (run.status, run.undo_status, taken()) == (status, "done", ["undo fan:a"])


def test_each_visit_of_a_race_undoes_its_own_losers(handler):
    @handler
    def again(state):
        return {"_next_step": "fan" if JOURNAL.count("fan:b") < 3 else None}

    assert (finished(race().then(again).dispatch(ITEMS)).undo_status, undos()) == ("done", ["fan:a"] * 3)


# Children.

BOOKING = chain("booking", "a", "b", undo=undo)


@in_both_styles
def test_every_child_is_undone_by_its_own_undos_and_a_completed_one_keeps_its_status(style):
    child = chain("child", "a", handler=style.work, undo=style.undo).wait_for_event("go")
    flow = chain("w", "first", undo=undo).for_each("items", child.then(style.work, "b", undo=style.undo), concurrency=2)
    run = stopped(flow, {"items": list("wxyz")})
    send_event(children(run)[0], "go")
    finished(cancel_workflow(finished(run)))
    done = undos()
    assert sorted(done) == ["a:w", "a:x", "a:y", "b:w", "first"]
    assert done[-1] == "first" and done.index("b:w") < done.index("a:w")
    assert child_statuses(run) == ["completed", "cancelled", "cancelled"]
    assert {each.undo_status for each in [run, *children(run)]} == {"done"}


def test_the_order_holds_across_levels():
    inner = chain("inner", "2", undo=undo).then(chain("innermost", "3", "4", undo=undo)).then(work, "5", undo=undo)
    flow = chain("w", "1", undo=undo).then(inner).parallel([chain("has one", "6", undo=undo), chain("has none", "x")])
    assert (cancelled(flow.then(work, "7", undo=undo)).undo_status, undos()) == ("done", list("7654321"))


def test_a_cancel_undoes_failed_held_and_tolerated_children():
    BROKEN.add("b:bad")
    flow = over(BOOKING, max_failures=1).for_each("items", chain("second", "c", "b", undo=undo).wait_for_event("go"))
    assert cancelled(flow, {"items": ["bad", "good"]}).undo_status == "done"
    done = undos()
    assert sorted(done[:4]) == ["b:bad", "b:good", "c:bad", "c:good"]
    assert sorted(done[4:]) == ["a:bad", "a:good", "b:bad", "b:good"]


def test_undo_on_failure_of_a_parent_undoes_its_children():
    BROKEN.add("b:bad")
    flow = workflow("w", undo_on_failure=True).for_each("items", BOOKING.wait_for_event("go"))
    run = finished(flow.dispatch({"items": ["bad", "good"]}))
    assert (run.status, run.undo_status, sorted(undos())) == ("failed", "done", ["a:bad", "a:good", "b:bad", "b:good"])


def test_a_child_that_was_undone_is_replaced_once_its_undos_have_succeeded():
    BROKEN.update({"b:x", "undo a:x"})
    run = stopped(over(undone_on_failure("a", "b", name="child")), {"items": ["x"]})
    BROKEN.remove("b:x")
    assert (finished(retry_workflow(run)).status, taken(), len(children(run))) == ("failed", ["undo a:x"], 1)
    mend()
    assert (finished(retry_workflow(run)).status, taken()) == ("running", ["undo a:x", "a:x", "b:x"])
    finished(cancel_workflow(run))
    assert (undos(), child_statuses(run)) == (["b:x", "a:x"], ["failed", "completed"])


def test_a_child_that_was_cancelled_by_itself_is_not_undone_again_with_its_parent():
    run = stopped(over(BOOKING.wait_for_event("go")), {"items": ["x"]})
    cancel_workflow(run.children.get())
    assert (finished(cancel_workflow(finished(run))).undo_status, undos()) == ("done", ["b:x", "a:x"])


def test_a_failed_undo_at_depth_stops_the_earlier_ones_above_and_one_retry_at_the_top_reaches_it():
    BROKEN.add("undo b:x")
    flow = chain("w", "first", undo=undo).for_each("items", workflow("middle").then(BOOKING))
    run = cancelled(flow, {"items": ["x", "y"]})
    assert (run.undo_status, sorted(undos())) == ("failed", ["a:y", "b:x", "b:y"])
    mend()
    assert (finished(retry_workflow(run)).undo_status, undos()) == ("done", ["b:x", "a:x", "first"])


def test_losing_children_are_undone_while_the_run_goes_on():
    BROKEN.add("b:failed")
    flow = over(BOOKING.wait_for_event("booked"), mode="first_success")
    run = stopped(flow, {"items": ["failed", "wins", "slow"]})
    send_event(children(run)[1], "booked")
    assert (finished(run).status, run.undo_status) == ("running", "done")
    assert sorted(undos()) == ["a:failed", "a:slow", "b:failed", "b:slow"]
    finished(cancel_workflow(run))
    assert undos() == ["b:wins", "a:wins"]


def test_losing_children_that_had_completed_are_undone():
    run = finished(over(BOOKING.sleep(0), mode="quorum", quorum=2).dispatch(ITEMS))
    [loser] = set(ITEMS["items"]) - {entry["item"] for entry in run.state["out"]["results"]}
    assert (run.status, run.undo_status, undos()) == ("completed", "done", [f"b:{loser}", f"a:{loser}"])


def test_children_that_a_deadline_cancelled_are_undone_once():
    run = stopped(over(BOOKING.sleep(7200), deadline=3600, max_failures=1), {"items": ["x"]})
    assert (statuses_of("booking"), sorted(UNDONE_OUTPUTS)) == (["cancelled"], ["a:x", "b:x"])
    assert (finished(cancel_workflow(run)).undo_status, taken()) == ("done", [])


def test_the_failed_undo_of_a_loser_inside_a_child_is_retried_on_that_child():
    child = race()
    BROKEN.add("undo fan:a")
    run = finished(workflow("parent").then(child).dispatch(ITEMS))
    assert (run.status, run.children.get().undo_status) == ("completed", "failed")
    mend()
    assert (finished(retry_workflow(run.children.get())).undo_status, taken()) == ("done", ["undo fan:a"])


def test_a_paused_child_is_undone():
    run = stopped(over(BOOKING.wait_for_event("go")), {"items": ["x"]})
    pause_workflow(run.children.get())
    finished(cancel_workflow(resume_workflow(pause_workflow(run))))
    assert undos() == ["b:x", "a:x"]


def test_an_undo_can_give_up_at_once(handler):
    @handler
    def refuse(state, output):
        JOURNAL.append(current_job.attempt)
        raise PermanentError

    assert (cancelled(workflow("w").then(work, undo=refuse)).undo_status, JOURNAL) == ("failed", [1])


def test_a_cancel_straight_after_a_retry_undoes_each_child_once():
    BROKEN.add("b:x")
    run = stopped(over(workflow("middle").then(BOOKING)), {"items": ["x"]})
    assert (finished(cancel_workflow(retry_workflow(run))).undo_status, taken()) == ("done", ["undo b:x", "undo a:x"])


def test_a_cancel_while_a_child_is_being_replaced_waits_for_the_old_ones_undos():
    BROKEN.add("undo a:x")
    run = stopped(chain("w", "first", undo=undo).for_each("items", BOOKING.wait_for_event("go")), {"items": ["x"]})
    cancel_workflow(run.children.get())
    finished(retry_workflow(finished(run)))
    assert (finished(cancel_workflow(run)).undo_status, "first" in UNDONE_OUTPUTS) == ("failed", False)
    mend()
    assert (finished(retry_workflow(run)).undo_status, taken()) == ("done", ["undo a:x", "undo first"])


def test_a_childs_failed_undo_that_was_retried_on_the_child_lets_the_parents_retry_go_on():
    BROKEN.add("undo a:x")
    run = cancelled(chain("w", "first", undo=undo).for_each("items", BOOKING), {"items": ["x"]})
    mend()
    finished(retry_workflow(run.children.get()))
    assert (finished(retry_workflow(run)).undo_status, taken()) == ("done", ["undo a:x", "undo first"])


def test_a_child_whose_output_was_refused_is_undone():
    run = cancelled(over(BOOKING, output_keys=["absent"]), {"items": ["x"]})
    assert (run.undo_status, undos()) == ("done", ["b:x", "a:x"])


def test_a_child_that_completed_while_its_parent_was_failed_is_undone():
    BROKEN.add("b:bad")
    run = stopped(over(BOOKING.wait_for_approval("review")), {"items": ["bad", "good"]})
    approve_workflow(children(run)[1])
    assert finished(cancel_workflow(finished(run))).undo_status == "done"
    assert sorted(undos()) == ["a:bad", "a:good", "b:bad", "b:good"]


def test_each_visit_of_a_step_of_children_is_undone(handler):
    @handler
    def again(state):
        return {"items": ["y"], "_next_step": "fan" if state["items"] == ["x"] else None}

    cancelled(over(BOOKING).then(again), {"items": ["x"]})
    assert undos() == ["b:y", "a:y", "b:x", "a:x"]


def test_the_undo_of_a_race_inside_a_child_is_waited_for_by_a_cancel_from_above():
    child = race()
    BROKEN.add("undo fan:a")
    run = cancelled(chain("w", "first", undo=undo).then(child), ITEMS)
    assert (run.undo_status, "first" in UNDONE_OUTPUTS) == ("failed", False)
    mend()
    assert (finished(retry_workflow(run)).undo_status, undos()) == ("done", ["fan:a", "fan:b", "first"])


def test_a_failed_run_is_not_retried_beside_the_undo_of_a_later_run_with_its_unique_key():
    flow = chain("w", "a", "b", "c", undo=undo)
    BROKEN.add("a")
    first = stopped(flow, unique_key=1)
    mend()
    cancel_workflow(stopped(flow, unique_key=1))
    finished(retry_workflow(first))
    assert taken() == ["undo c", "undo b", "undo a", "a", "b", "c"]


def test_a_run_cancelled_while_it_waits_for_an_earlier_undo_does_not_let_the_next_one_pass():
    flow = chain("w", "a", "b", undo=undo)
    cancel_workflow(stopped(flow, unique_key=1))
    cancel_workflow(flow.dispatch(unique_key=1))
    finished(resume_workflow(pause_workflow(flow.dispatch(unique_key=1))))
    assert taken() == ["undo b", "undo a", "a", "b"]

"""Child runs, waits and undos under real workers: slots, crashes, real time, locks and late handlers."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from django_queuety import (
    InvalidTransition,
    approve_workflow,
    cancel_workflow,
    current_job,
    pause_workflow,
    reject_workflow,
    retry_workflow,
    send_event,
    wake_workflow,
    workflow,
)
from django_queuety.models import Step, Workflow
from tests.support import Probe, wait_until
from tests.workers import acts
from tests.workers.scenes import PATIENCE, QUICK, another_run_completes, completed, fan_out, outputs, several


def act(state):
    """The child of an item does what `acts.branch` does with that item."""
    return {"result": acts.branch(state, state["item"], state["index"])}


def begin(state):
    acts.note("begin")
    return {"begun": True}


def undo_begin(state, output):
    acts.note("undo begin")


def undo_item(state, item, index, output):
    acts.note("undo", item=item, output=output)


def held_undo_item(state, item, index, output):
    undo_item(state, item, index, output)
    Probe.current().block("undo")


def lose_the_race(state, item, index):
    """The first item wins, once the next two have started. They outlast the race."""
    acts.note("start")
    if index == 0:
        Probe.current().wait_for("start", 3, run=current_job.workflow_id)
    else:
        acts.gate()
    return f"booking {index}"


def quick_until(state, item, index):
    """Quick branches make a worker claim many at once. From the index `item` on, they wait to be cancelled."""
    acts.note("start")
    if index >= item:
        acts.note("stuck")
        acts.watch()


def over(child, **options):
    return workflow("parent").for_each("items", child, "out", name="fan", **options)


def undone(run, status="done"):
    wait_until(Workflow.objects.filter(pk=run.pk, undo_status=status).exists, PATIENCE)
    run.refresh_from_db()
    return run


def parked(run):
    wait_until(Step.objects.filter(workflow=run, status="running", running=1).exists)
    return run


def undo_outputs(probe, run):
    return sorted((event["index"], event["output"]) for event in probe.events("undo", run=run.pk))


def names(probe, run):
    return [event["event"] for event in probe.events(run=run.pk)]


ACTOR = workflow("actor", max_attempts=1).then(act)


# Trees.


def test_one_thread_finishes_a_tree_while_other_runs_wait(worker):
    worker("--threads", 1, "--async-slots", 1)
    waiting = [workflow("w").sleep(3600), workflow("w").wait_for_event("go"), workflow("w").wait_for_approval("review")]
    asleep, for_event, for_approval = [parked(flow.then(begin).dispatch()) for flow in waiting]
    middle = workflow("middle").for_each("item", ACTOR, "parts").parallel([workflow("last").then(begin)] * 2)
    run = over(middle).dispatch({"items": [["ok"] * 3] * 3})
    assert (outputs(run), Workflow.objects.filter(name="actor").count()) == ([{"begun": True}] * 3, 9)
    wake_workflow(asleep)
    send_event(for_event, "go")
    approve_workflow(for_approval)
    assert [each.wait(PATIENCE).status for each in (asleep, for_event, for_approval)] == ["completed"] * 3


def test_a_tree_and_an_undo_go_on_after_their_worker_is_killed(worker, probe):
    first = worker(queuety=QUICK)
    tree = over(workflow("middle").then(begin).then(ACTOR)).dispatch({"items": ["ok", "gate", "gate"]})
    flow = workflow("w").then(begin, undo=undo_begin)
    undoing = flow.for_each("items", acts.branch, undo=held_undo_item).wait_for_event("go").dispatch({"items": ["ok"]})
    lost = fan_out(["gate"], undo=undo_item)
    wait_until(undoing.steps.filter(name="go").exists)
    cancel_workflow(undoing)
    probe.wait_for("undo")
    probe.wait_for("start", 3, item="gate")
    wait_until(tree.steps.filter(succeeded=1).exists)
    first.kill()
    cancel_workflow(lost)
    probe.open()
    probe.open("undo")
    second = worker(queuety=QUICK)
    assert [output["result"] for output in outputs(tree)] == [first.pid, second.pid, second.pid]
    assert Counter(Workflow.objects.values_list("name", flat=True)) == Counter(
        parent=1, middle=3, actor=3, w=1, scene=1
    )
    assert probe.count("begin") == 4
    assert names(probe, undone(undoing))[-3:] == ["undo", "undo", "undo begin"]
    assert undo_outputs(probe, undone(lost)) == [(0, None)]


def test_when_a_parent_fails_its_childrens_running_jobs_finish_and_the_rest_waits_for_the_retry(worker, probe):
    worker()
    run = over(ACTOR.then(begin)).dispatch({"items": ["gate", "own_gate fail_unless_fixed"]})
    probe.wait_for("start", 2)
    probe.open(0)
    assert run.wait(PATIENCE).status == "failed"
    held = wait_until(run.children.filter(status="paused").first)
    probe.open()
    wait_until(held.steps.filter(name="begin").exists)
    another_run_completes()
    assert probe.count("begin") == 0
    probe.open("fixed")
    completed(retry_workflow(run))
    assert (probe.count("start", run=held.pk), probe.count("begin")) == (1, 2)


def test_a_cancel_and_a_deadline_stop_the_handlers_of_grandchildren(worker, probe):
    worker()
    middle = workflow("middle").then(ACTOR)
    run = over(middle).dispatch({"items": ["watch"] * 2})
    probe.wait_for("start", 2)
    cancel_workflow(run)
    probe.wait_for("cancelled", 2)
    late = over(middle, deadline=2).dispatch({"items": ["watch"]}).wait(PATIENCE)
    assert late.state["out"]["failures"][0]["error_type"] == "DeadlineExceeded"
    probe.wait_for("cancelled", 3)


def test_a_small_run_does_not_wait_behind_a_wide_step_of_slow_children(worker, probe):
    worker("--threads", 2)
    wide = over(ACTOR, stream_results=True).dispatch({"items": ["nap"] * 200_000})
    wait_until(lambda: wide.children.count() >= 1000)
    before = probe.count("start")
    completed(over(workflow("small").then(begin).then(begin)).dispatch({"items": [0, 1]}))
    assert probe.count("start") - before < 100
    cancel_workflow(wide)
    wait_until(lambda: not wide.children.filter(status="running").exists())
    assert wide.children.count() < 2000


# Waits.


def test_sleeps_and_timeouts_take_real_time_and_an_event_sent_in_time_wins_with_every_worker_down(worker):
    payment = workflow("w").wait_for_event("paid", timeout=1)
    in_time, late = payment.dispatch(), payment.dispatch()
    send_event(in_time, "paid", "in time")
    time.sleep(1)
    send_event(late, "paid", "late")
    worker()
    assert (in_time.wait(PATIENCE).state, late.wait(PATIENCE).status) == ({"paid": "in time"}, "failed")
    assert retry_workflow(late).wait(PATIENCE).state == {"paid": "late"}

    jumping = workflow("w").wait_for_approval("review", timeout=1, on_timeout="end").sleep(3600).then(begin, "end")
    runs = [flow.dispatch() for flow in (workflow("w").sleep(1), payment, jumping)]
    assert [run.wait(PATIENCE).status for run in runs] == ["completed", "failed", "completed"]
    assert all((run.finished_at - run.created_at).total_seconds() >= 0.99 for run in runs)


def in_a_thread(function, *arguments):
    try:
        return function(*arguments)
    except InvalidTransition as error:
        return error
    finally:
        connection.close()


@pytest.mark.postgresql
def test_send_event_does_not_wait_for_a_locked_run_nor_hold_one_up(worker):
    worker()
    run = parked(workflow("w").wait_for_event("first").wait_for_event("second").dispatch())
    with ThreadPoolExecutor(1) as other, transaction.atomic():
        pause_workflow(run)  # It holds the run's lock until the transaction ends.
        assert other.submit(in_a_thread, send_event, run.pk, "second", 2).result(PATIENCE) is True
        transaction.set_rollback(True)
    with ThreadPoolExecutor(1) as other, transaction.atomic():
        send_event(run, "second", "uncommitted")
        other.submit(in_a_thread, send_event, run.pk, "first", 1).result(PATIENCE)
        wait_until(Workflow.objects.filter(pk=run.pk, status="completed").exists)
    assert run.wait().state == {"first": 1, "second": 2}


def test_racing_senders_and_deciders_each_count_once(worker):
    several(worker, 2)
    flow = workflow("w").wait_for_approval("review", on_reject="paid")
    run = flow.wait_for_event("paid").wait_for_event("paid", result_key="again").dispatch()
    with ThreadPoolExecutor(4) as threads:
        decisions = [threads.submit(in_a_thread, decide, run.pk) for decide in (approve_workflow, reject_workflow) * 2]
        sent = [threads.submit(in_a_thread, lambda: send_event(run.pk, "paid", 1, idempotency_key=1)) for _ in range(4)]
    assert sum(isinstance(decision.result(), Workflow) for decision in decisions) == 1
    assert sorted(each.result() for each in sent) == [False, False, False, True]
    send_event(run, "paid", 2)
    assert (run.wait(PATIENCE).state["paid"], run.state["again"]) == (1, 2)


# Undos.


def test_an_undo_waits_for_its_handler_and_gets_the_late_result(worker, probe):
    command = worker()
    flow = workflow("w").then(begin, undo=undo_begin)
    run = flow.for_each("items", acts.branch, undo=undo_item).dispatch({"items": ["gate"]})
    plain = flow.for_each("items", acts.branch).dispatch({"items": ["gate"]})
    awaiting = fan_out(["hang"], acts.async_branch, undo=undo_item)
    probe.wait_for("start", 3)
    for each in (run, plain, awaiting):
        cancel_workflow(each)
    assert names(probe, undone(awaiting)) == ["start", "cancelled", "undo"]
    another_run_completes()
    assert (probe.count("undo"), probe.count("undo begin")) == (1, 0)
    probe.open()
    assert names(probe, undone(run)) == ["begin", "start", "end", "undo", "undo begin"]
    assert undo_outputs(probe, run) == [(0, command.pid)]
    assert names(probe, undone(plain))[-2:] == ["end", "undo begin"]


def test_a_parents_undo_waits_for_the_handlers_of_children_that_have_no_undo(worker, probe):
    worker()
    run = workflow("w").then(begin, undo=undo_begin).for_each("items", ACTOR).dispatch({"items": ["watch gate"]})
    probe.wait_for("start")
    cancel_workflow(run)
    probe.wait_for("cancelled")
    another_run_completes()
    assert not Step.every.filter(workflow=run, name="begin", kind="undo").exists()
    probe.open()
    undone(run)
    assert [event["event"] for event in probe.events()][-2:] == ["end", "undo begin"]


def test_an_undo_waits_for_a_handler_that_timed_out(worker, probe):
    command = worker("--grace", 600)
    neighbour = fan_out(["own_gate"])  # While it runs, the process that it shares with the others is not killed.
    probe.wait_for("start")
    flow = workflow("w", undo_on_failure=True, max_attempts=1)
    late, stuck, overdue = (
        flow.for_each("items", acts.branch, undo=undo_item, **{limit: 1}).dispatch({"items": [item]})
        for item, limit in (("watch gate", "timeout"), ("watch hang", "timeout"), ("watch gate", "deadline"))
    )
    probe.wait_for("cancelled", 3)
    cancel_workflow(stuck)
    another_run_completes()
    assert probe.count("undo") == 0
    probe.open()
    probe.wait_for("end", 2, item="watch gate")
    probe.open(0)
    completed(neighbour)
    assert undo_outputs(probe, undone(late)) == undo_outputs(probe, undone(overdue)) == [(0, command.pid)]
    assert undo_outputs(probe, undone(stuck)) == [(0, None)]


def test_the_losers_of_a_race_are_undone_once_they_stop_and_the_run_does_not_wait_for_them(worker, probe):
    worker()
    run = fan_out([0] * 5, lose_the_race, mode="first_success", concurrency=3, undo=undo_item)
    assert (outputs(run), run.undo_status, probe.count("undo")) == (["booking 0"], "running", 0)
    probe.open()
    assert undo_outputs(probe, undone(run)) == [(1, "booking 1"), (2, "booking 2")]


def test_jobs_that_were_claimed_but_never_started_are_not_undone(worker, probe):
    worker("--threads", 2)
    run = fan_out([300] * 5000, quick_until, undo=undo_item)
    probe.wait_for("stuck", 2)
    claimed = cancel_workflow(run).steps.get().next_index
    undone(run)
    started = sorted(event["index"] for event in probe.events("start"))
    assert [index for index, _ in undo_outputs(probe, run)] == started
    assert len(started) < claimed


def test_a_dispatch_waits_for_the_undo_of_the_run_that_had_its_unique_key(worker, probe):
    worker()
    flow = workflow("w").for_each("items", acts.branch, undo=held_undo_item).wait_for_event("go")
    old = flow.dispatch({"items": ["ok"]}, unique_key="index")
    probe.wait_for("end")
    with transaction.atomic():
        cancel_workflow(old)
        new = flow.dispatch({"items": ["ok"]}, unique_key="index")
    probe.wait_for("undo")
    probe.wait_for("end", run=flow.dispatch({"items": ["ok"]}, unique_key="another").pk)
    assert names(probe, new) == []
    probe.open("undo")
    probe.wait_for("end", run=new.pk)
    assert Workflow.objects.get(pk=old.pk).undo_status == "done"

"""Steps that wait for a time, an event or a person."""

import time
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser, User
from django.db import transaction
from django.utils import timezone

from django_queuety import (
    InvalidTransition,
    QueuetyError,
    SerializationError,
    approve_workflow,
    asend_event,
    cancel_workflow,
    current_job,
    pause_workflow,
    reject_workflow,
    resume_workflow,
    retry_workflow,
    send_event,
    wake_workflow,
    workflow,
)
from django_queuety.models import Workflow
from django_queuety.testing import drain
from tests.behaviour.common import UNUSUAL_VALUES, fan_out, finished, nothing, skipped, timed_out
from tests.behaviour.journal import (
    BROKEN,
    JOURNAL,
    alert,
    chain,
    child_statuses,
    empty_journal,  # noqa: F401
    in_both_styles,
    mend,
    over,
    taken,
    work,
)

pytestmark = pytest.mark.django_db

HOUR, DAY = 3600, 86400
MOMENT = 0.05  # A real timeout that a test can outwait, since `drain` brings none nearer.
PAYMENT = workflow("payment").wait_for_event("paid").then(work, "ship")
REVIEW = workflow("review").wait_for_approval("review").then(work, "publish")


def note_time(state):
    return {"skipped": skipped()}


def to_the_end(state):
    return {"_next_step": "end"}


def repeat_until_stop(state):
    JOURNAL.append(state["tick"])
    return {"_next_step": None if state["tick"] == "stop" else "tick"}


def with_a_detour(flow):
    """Adds the step "usual", which jumps past the step "detour"."""
    return flow.then(to_the_end, "usual").then(work, "detour").then(nothing, "end")


def visited(run):
    return [step.name for step in run.steps.all()]


def overdue(run):
    """Let a timeout of MOMENT pass."""
    time.sleep(MOMENT)
    return run


def about(seconds):
    return pytest.approx(seconds, abs=30)


# Sleeping.


@pytest.mark.parametrize(("duration", "seconds"), [(HOUR, HOUR), (timedelta(days=400), 400 * DAY), (0.5, 0), (0, 0)])
def test_a_sleep_lasts_for_its_duration_and_changes_nothing(duration, seconds):
    run = finished(workflow("w").sleep(duration).then(note_time).dispatch({"a": 1}))
    assert run.state == {"a": 1, "skipped": about(seconds)}


@pytest.mark.parametrize(
    ("moment", "seconds"),
    [
        (lambda: timezone.now() + timedelta(days=1), DAY),
        (lambda: datetime.now(ZoneInfo("Asia/Kolkata")) + timedelta(hours=1), HOUR),
        (lambda: timezone.localtime().replace(tzinfo=None) + timedelta(hours=1), HOUR),
        (lambda: timezone.now() - timedelta(days=1), 0),
        (lambda: datetime.min.replace(tzinfo=UTC), 0),
        (lambda: datetime.min, 0),
    ],
    ids=["aware", "another zone", "naive", "past", "earliest", "earliest naive"],
)
def test_a_sleep_lasts_until_the_datetime_in_the_state(moment, seconds):
    run = finished(workflow("w").sleep(until_key="at").then(note_time).dispatch({"at": moment()}))
    assert run.state["skipped"] == about(seconds)


@pytest.mark.parametrize("moment", [datetime.max, datetime.max.replace(tzinfo=UTC)])
def test_a_sleep_until_the_end_of_time_can_be_woken(moment):
    run = wake_workflow(workflow("w").sleep(until_key="at").dispatch({"at": moment}))
    assert run.status == "completed"


@pytest.mark.parametrize("state", [{}, {"at": None}, {"at": "2030-01-01T00:00"}, {"at": 5}, {"at": date(2030, 1, 1)}])
def test_a_sleep_with_no_datetime_fails_the_run_and_says_so(state):
    run = finished(workflow("w").sleep(until_key="at").dispatch(state))
    assert run.status == "failed" and "state['at']" in run.error
    assert ("must be a datetime" if state else "is missing") in run.error


def test_sleeps_and_a_delay_add_up_and_have_names():
    run = finished(workflow("w").sleep(HOUR).sleep(HOUR).sleep(HOUR, name="nap").then(note_time).dispatch(delay=DAY))
    assert (visited(run)[:3], run.state["skipped"]) == (["sleep", "sleep_2", "nap"], about(DAY + 3 * HOUR))


def test_each_visit_of_a_sleep_sleeps_again(handler):
    @handler
    def poll(state):
        return {"polls": state["polls"] + 1, "_next_step": "sleep" if state["polls"] < 2 else None}

    run = finished(workflow("w").sleep(HOUR).then(poll).then(note_time).dispatch({"polls": 0}))
    assert run.state == {"polls": 3, "skipped": about(3 * HOUR)}


def test_the_clock_of_a_sleep_runs_through_a_pause(handler):
    @handler
    def pause(state):
        pause_workflow(run)

    @handler
    def resume(state):
        JOURNAL.append(Workflow.objects.get(pk=run.pk).steps.get().status)
        resume_workflow(run)

    run = workflow("w").sleep(2 * HOUR).then(note_time).dispatch()
    workflow("operator").sleep(HOUR).then(pause).sleep(2 * HOUR).then(resume).dispatch()
    assert (finished(run).state["skipped"], JOURNAL) == (about(3 * HOUR), ["running"])


def test_an_operator_can_wake_a_sleep_and_only_that_one():
    run = finished(wake_workflow(workflow("w").sleep(DAY).sleep(HOUR).then(note_time).dispatch()))
    assert run.state["skipped"] == about(HOUR)


def test_only_a_sleeping_run_can_be_woken():
    cancelled = cancel_workflow(workflow("w").sleep(DAY).dispatch())
    for run in (finished(PAYMENT.dispatch()), finished(REVIEW.dispatch()), chain("w", "a").dispatch(), cancelled):
        with pytest.raises(InvalidTransition, match="not asleep"):
            wake_workflow(run)


@pytest.mark.parametrize(("operate", "flow"), [(wake_workflow, workflow("w").sleep(DAY)), (approve_workflow, REVIEW)])
def test_a_paused_run_that_is_woken_or_approved_stays_paused(operate, flow):
    run = flow.then(work, "after").dispatch()
    assert (finished(operate(pause_workflow(run))).status, taken()) == ("paused", [])
    assert finished(resume_workflow(run)).status == "completed"


# Events.


@in_both_styles
def test_a_run_waits_for_its_event_and_the_payload_goes_to_the_state(style):
    flow = workflow("w").wait_for_event("paid").wait_for_event("paid", result_key="again").then(style.work, "ship")
    run, other = flow.dispatch(), flow.dispatch()
    assert (drain(), finished(run).status) == (0, "running")
    assert send_event(run, "paid", {"cents": 5}) is True
    assert (finished(run).status, run.state, visited(run)) == ("running", {"paid": {"cents": 5}}, ["paid", "paid_2"])
    assert async_to_sync(asend_event)(run.pk, "paid") is True
    assert finished(run).state == {"paid": {"cents": 5}, "again": None, "ship": "ship"}
    assert (finished(other).status, other.state) == ("running", {})


def test_events_sent_early_are_kept_and_each_visit_takes_the_oldest():
    run = workflow("w").wait_for_event("open").wait_for_event("tick").then(repeat_until_stop).dispatch()
    for payload in (1, 2):
        send_event(run, "tick", payload)
    assert (finished(run).status, JOURNAL) == ("running", [])
    send_event(run, "open")
    assert (finished(run).status, JOURNAL) == ("running", [1, 2])
    for payload in (3, "stop", "never read"):
        send_event(run, "tick", payload)
    assert (finished(run).status, JOURNAL) == ("completed", [1, 2, 3, "stop"])


def test_unusual_payloads_arrive_unchanged():
    run = workflow("w").wait_for_event("tick").then(repeat_until_stop).dispatch()
    for payload in [*UNUSUAL_VALUES, "stop"]:
        send_event(run, "tick", payload)
    assert (finished(run).status, JOURNAL) == ("completed", [*UNUSUAL_VALUES, "stop"])


@pytest.mark.parametrize("name", ["Payment.Succeeded", "é 😀", "%s :run ' \" \\", "$", "x" * 200])
def test_unusual_names_of_events(name):
    run = workflow("w").wait_for_event(name).dispatch()
    send_event(run, name, 1, idempotency_key=name)
    assert finished(run).state == {name: 1}


def test_an_aggregate_can_be_a_payload_and_outlives_its_run():
    source = finished(fan_out(stream_results=True).dispatch({"items": ["s"] * 3}))
    run = PAYMENT.dispatch()
    send_event(run, "paid", source.state["out"])
    source.delete()
    assert [entry["output"] for entry in finished(run).state["paid"]["results"]] == [0, 1, 2]


def test_an_event_is_stored_in_the_callers_transaction():
    run = finished(PAYMENT.dispatch())
    with transaction.atomic():
        send_event(run, "paid", "rolled back", idempotency_key=1)
        transaction.set_rollback(True)
    assert finished(run).status == "running"
    send_event(run, "paid", "kept", idempotency_key=1)
    assert finished(run).state["paid"] == "kept"


def test_a_handler_can_send_an_event_to_its_own_run_or_another(handler):
    @handler
    def charge(state):
        send_event(current_job.workflow_id, "paid", current_job.attempt)
        if current_job.attempt == 1:
            raise ValueError

    @handler
    async def forward(state):
        await asend_event(other, "paid", state["paid"])

    other = PAYMENT.dispatch()
    workflow("w").then(charge, atomic=True).wait_for_event("paid", timeout=1).then(forward).dispatch()
    assert finished(other).state["paid"] == 2


def test_a_repeated_key_is_ignored_in_every_status():
    flow = workflow("w").wait_for_event("tick").then(repeat_until_stop).then(work, "last")
    run, cancelled = flow.dispatch(), flow.dispatch()
    assert send_event(run, "tick", "stop", idempotency_key=7) and send_event(cancelled, "tick", 1, idempotency_key=7)
    assert not send_event(cancel_workflow(cancelled), "tick", idempotency_key=7)
    BROKEN.add("last")
    for operate in (pause_workflow, resume_workflow, finished, lambda run: mend(), retry_workflow, finished):
        operate(run)
        assert send_event(run, "tick", "again", idempotency_key="7") is False
    assert (run.status, run.state["tick"], run.events.count()) == ("completed", "stop", 1)


def test_an_ended_run_refuses_events():
    done = PAYMENT.dispatch()
    send_event(done, "paid")
    for run in (finished(done), cancel_workflow(PAYMENT.dispatch())):
        with pytest.raises(InvalidTransition, match=f"it is {run.status}"):
            send_event(run, "paid", idempotency_key="new")


def test_paused_and_failed_runs_keep_events():
    paused = pause_workflow(finished(PAYMENT.dispatch()))
    BROKEN.add("order")
    failed = finished(chain("w", "order").wait_for_event("paid").dispatch())
    for run in (paused, failed):
        send_event(run, "paid", 1)
        assert "paid" not in finished(run).state
    mend()
    assert finished(resume_workflow(paused)).state["paid"] == finished(retry_workflow(failed)).state["paid"] == 1


def test_a_name_that_the_run_never_waits_for_is_refused():
    with pytest.raises(ValueError, match=r"'payed'.*Did you mean 'paid'"):
        send_event(PAYMENT.dispatch(), "payed")
    for run, name in ((REVIEW.dispatch(), "review"), (PAYMENT.dispatch(), "\0"), (PAYMENT.dispatch(), "")):
        with pytest.raises(ValueError, match="never waits"):
            send_event(run, name)


def test_an_event_for_a_child_is_refused_by_its_parent_which_says_where_it_belongs():
    with pytest.raises(ValueError, match="child"):
        send_event(over(PAYMENT).dispatch({"items": [0]}), "paid")


def test_a_run_holds_about_a_thousand_unread_events():
    run = workflow("w").wait_for_event("paid").wait_for_event("other").dispatch()
    for key in range(1000):
        send_event(run, "paid", idempotency_key=key)
    with pytest.raises(QueuetyError, match="1,000"):
        send_event(run, "paid")
    assert send_event(run, "paid", idempotency_key=0) is False
    assert send_event(finished(run), "other")
    assert finished(run).status == "completed"


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"run": None}, TypeError, "a workflow run or its id"),
        ({"run": 2**40}, Workflow.DoesNotExist, "does not exist"),
        ({"run": 2**70}, Workflow.DoesNotExist, "does not exist"),
        ({"run": Workflow()}, (TypeError, ValueError, Workflow.DoesNotExist), "run"),
        ({"event": None}, TypeError, "event must be"),
        ({"payload": {"a": object()}}, SerializationError, "the payload"),
        ({"idempotency_key": ""}, ValueError, "idempotency_key is empty"),
        ({"idempotency_key": 1.5}, ValueError, "idempotency_key must be"),
        ({"idempotency_key": "x" * 256}, ValueError, "at most 255"),
    ],
)
def test_bad_arguments_of_send_event_store_nothing(arguments, error, text):
    run = PAYMENT.dispatch()
    with pytest.raises(error, match=text):
        send_event(**{"run": run, "event": "paid"} | arguments)
    assert finished(run).status == "running"


def test_a_payload_must_fit_the_limit_and_so_must_the_state_with_it(settings):
    settings.QUEUETY = {"MAX_VALUE_BYTES": 5000}
    run = PAYMENT.dispatch({"large": "x" * 3000})
    with pytest.raises(SerializationError, match="MAX_VALUE_BYTES"):
        send_event(run, "paid", "x" * 6000)
    send_event(run, "paid", "x" * 3000)
    assert finished(run).status == "failed" and "MAX_VALUE_BYTES" in run.error


def test_a_loop_of_waits_stops_at_max_transitions(settings):
    settings.QUEUETY = {"MAX_TRANSITIONS": 5}
    run = timed_out(workflow("w").wait_for_event("tick", timeout=0.001, on_timeout="tick").dispatch())
    assert run.status == "failed" and "MAX_TRANSITIONS" in run.error


# Timeouts.

TIMED = pytest.mark.parametrize("wait", ["wait_for_event", "wait_for_approval"])


def waiting(wait, **settings):
    return getattr(workflow("w"), wait)("answer", **settings)


@TIMED
def test_drain_never_lets_a_wait_time_out_however_much_it_skips(wait):
    run = waiting(wait, timeout=HOUR).dispatch()
    later = workflow("w").sleep(DAY).then(waiting(wait, timeout=HOUR)).dispatch()
    for _ in range(2):
        workflow("sleeper").sleep(10 * DAY).dispatch()
        assert (finished(run).status, child_statuses(later)) == ("running", ["running"])
    for each in (run, later.children.get()):
        approve_workflow(each) if wait == "wait_for_approval" else send_event(each, "answer")
    assert finished(run).status == finished(later).status == "completed"


@TIMED
def test_a_timeout_fails_the_run_as_wait_timeout(wait):
    run = finished(overdue(waiting(wait, timeout=MOMENT).on_failure(alert).dispatch()))
    assert (run.status, run.steps.get().jobs.get().error_type, taken()) == ("failed", "WaitTimeout", ["on_failure"])
    assert "WaitTimeout" in run.error and "answer" not in run.state


@TIMED
def test_a_retry_waits_afresh(wait):
    run = timed_out(waiting(wait, timeout=MOMENT).dispatch())
    retried_at = timezone.now()
    assert timed_out(retry_workflow(run)).finished_at >= retried_at + timedelta(seconds=MOMENT * 0.9)
    assert run.steps.get().jobs.get().attempts.count() == 2


@TIMED
def test_a_timeout_can_jump_with_the_result_none(wait):
    flow = with_a_detour(waiting(wait, timeout=MOMENT, on_timeout="detour"))
    run = finished(overdue(flow.dispatch({"answer": "old"})))
    assert (run.status, visited(run), run.state["answer"]) == ("completed", ["answer", "detour", "end"], None)


def test_an_event_sent_before_the_timeout_wins_though_no_worker_looked():
    run = with_a_detour(workflow("w").wait_for_event("paid", timeout=1, on_timeout="detour")).dispatch()
    send_event(run, "paid")
    time.sleep(1)
    assert visited(finished(run)) == ["paid", "usual", "end"]


def test_a_late_event_loses_and_serves_the_retry():
    run = overdue(workflow("w").wait_for_event("paid", timeout=MOMENT).dispatch())
    send_event(run, "paid", "late")
    assert finished(run).status == "failed"
    assert finished(retry_workflow(run)).state == {"paid": "late"}


def test_a_late_event_serves_the_next_visit():
    run = overdue(workflow("w").wait_for_event("paid", timeout=MOMENT, on_timeout="paid").dispatch())
    send_event(run, "paid", "late")
    assert (finished(run).state, visited(run)) == ({"paid": "late"}, ["paid", "paid"])


def test_a_late_decision_is_refused():
    run = overdue(workflow("w").wait_for_approval("review", timeout=MOMENT).dispatch())
    with pytest.raises(InvalidTransition, match="timed out"):
        approve_workflow(run)
    assert finished(run).status == "failed"


def test_a_childs_timeout_fails_its_branch_as_wait_timeout_and_the_parents_retry_waits_afresh():
    run = timed_out(over(workflow("child").wait_for_event("paid", timeout=MOMENT)).dispatch({"items": [0]}))
    assert run.state["out"]["failures"][0]["error_type"] == "WaitTimeout"
    send_event(run.children.get(), "paid")
    assert finished(retry_workflow(run)).status == "completed"


# Approvals.


@pytest.mark.parametrize(
    ("by", "name"), [(None, None), ("ann", "ann"), (User(username="émile"), "émile"), (AnonymousUser(), None)]
)
def test_an_approval_goes_to_the_state(by, name):
    run, before = finished(REVIEW.dispatch()), timezone.now()
    assert (run.status, taken()) == ("running", [])
    assert approve_workflow(run, by=by, comment="Fine \0 😀") is run
    decision = finished(run).state["review"]
    assert before <= decision.pop("at") <= timezone.now()
    assert (decision, taken()) == ({"approved": True, "by": name, "comment": "Fine \0 😀"}, ["publish"])


def test_a_rejection_cancels_the_run(signal_log):
    run = reject_workflow(finished(REVIEW.on_failure(alert).dispatch()).pk, by="ann")
    assert (run.status, run.state["review"]["approved"], run.state["review"]["comment"]) == ("cancelled", False, "")
    finished(run)
    assert (taken(), [record.signal for record in signal_log.all()]) == ([], ["workflow_cancelled"])


@pytest.mark.parametrize(("decide", "path"), [(approve_workflow, "usual"), (reject_workflow, "detour")])
def test_a_rejection_can_jump(decide, path):
    run = finished(decide(with_a_detour(workflow("w").wait_for_approval("review", on_reject="detour")).dispatch()))
    assert (run.status, visited(run)) == ("completed", ["review", path, "end"])


def test_the_first_decision_stands():
    run = approve_workflow(REVIEW.dispatch(), by="first")
    for decide in (approve_workflow, reject_workflow):
        with pytest.raises(InvalidTransition, match="no open approval"):
            decide(run, by="second")
    assert finished(run).state["review"]["by"] == "first"


def test_a_decision_needs_an_open_approval():
    early = chain("w", "a").wait_for_approval("review").dispatch()
    for run in (early, PAYMENT.dispatch(), cancel_workflow(REVIEW.dispatch()), over(REVIEW).dispatch({"items": [0]})):
        with pytest.raises(InvalidTransition, match="no open approval"):
            approve_workflow(run)
    assert finished(early).status == "running"


def test_a_delayed_run_has_no_open_approval_yet():
    with pytest.raises(InvalidTransition):
        approve_workflow(REVIEW.dispatch(delay=DAY))


def test_visit_keeps_a_stale_decision_from_the_next_round():
    run = finished(chain("w", "draft").wait_for_approval("review", on_reject="draft").dispatch())
    first = run.current_step.visit
    finished(reject_workflow(run, visit=first))
    with pytest.raises(InvalidTransition, match=f"not {first}"):
        approve_workflow(run, visit=first)
    assert approve_workflow(run, visit=run.current_step.visit).status == "completed"
    assert taken() == ["draft", "draft"]


def test_a_decision_is_made_in_the_callers_transaction():
    run = finished(REVIEW.dispatch())
    with transaction.atomic():
        reject_workflow(run)
        transaction.set_rollback(True)
    assert finished(approve_workflow(run)).status == "completed"


def test_a_rejected_child_is_a_failed_branch_and_a_retry_asks_again():
    run = finished(over(REVIEW).dispatch({"items": ["x"]}))
    reject_workflow(run.children.get())
    assert finished(run).status == "failed"
    approve_workflow(finished(retry_workflow(run)).children.get(status="running"))
    assert (finished(run).status, taken()) == ("completed", ["publish:x"])


@pytest.mark.parametrize("arguments", [{"by": 7}, {"comment": None}, {"visit": "one"}, {"visit": True}])
def test_bad_arguments_of_a_decision_change_nothing(arguments):
    run = REVIEW.dispatch()
    with pytest.raises(TypeError, match=f"{next(iter(arguments))} must be"):
        reject_workflow(run, **arguments)
    assert finished(run).status == "running"


def test_a_waiting_run_holds_its_unique_key_and_can_be_cancelled():
    run = finished(PAYMENT.dispatch(unique_key=1))
    assert PAYMENT.dispatch(unique_key=1) == run
    assert finished(cancel_workflow(run)).steps.get().jobs.get().status == "cancelled"


@pytest.mark.parametrize(("in_time", "status"), [(True, "completed"), (False, "failed")])
def test_a_paused_wait_is_judged_once_it_is_resumed(in_time, status):
    run = workflow("w").wait_for_event("paid", timeout=0.5).dispatch()
    if in_time:
        send_event(run, "paid")
    pause_workflow(run)
    time.sleep(0.5)
    assert finished(run).status == "paused"
    assert finished(resume_workflow(run)).status == status

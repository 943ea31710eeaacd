"""A child run's side of its tree: obeying its parent's orders, and answering when it can."""

import json

from django_queuety import codec
from django_queuety.engine import operations, undo
from django_queuety.engine.messages import Failure
from django_queuety.engine.stop import abandon
from django_queuety.kinds.approval import APPROVAL
from django_queuety.store.changes import Changes
from django_queuety.store.contents import NOT_READ
from django_queuety.store.inbox import Entry
from django_queuety.store.rows import LockedRun, LockedStep
from django_queuety.store.tables import ATTEMPTS, JOBS
from django_queuety.vocabulary import (
    CANCELLABLE,
    LIVE,
    Hold,
    JobStatus,
    Question,
    RunStatus,
    StepStatus,
    UndoMark,
    UndoStatus,
    Verb,
)

# Without the "+ 0", PostgreSQL would look for it by walking every attempt, newest first.
_LAST_ATTEMPT = (
    f"FROM {ATTEMPTS} a WHERE a.id ="
    f" (SELECT max(b.id + 0) FROM {ATTEMPTS} b WHERE b.job_id = j.id AND b.error_type = j.error_type)"
)
_FIRST_FAILURE = (
    f"SELECT j.id, j.error_type, j.error_message, coalesce((SELECT a.place {_LAST_ATTEMPT}), ''),"
    f" coalesce((SELECT a.traceback {_LAST_ATTEMPT}), '') FROM {JOBS} j"
    " WHERE j.id >= :first AND j.id < :stop AND j.cause IS NOT NULL ORDER BY j.id LIMIT 1"
)


def obey(changes: Changes, orders: list[Entry]) -> None:
    """Carry out the orders, oldest first. The transaction holds their runs' current steps."""
    again = {}
    for order in orders:
        run = changes.runs[order.workflow_id]
        step = changes.current_step(run)
        if order.verb == Verb.HOLD:
            _hold(changes, step)
        elif order.verb == Verb.RELEASE:
            _release(changes, step)
        elif order.verb == Verb.DISMISS:
            _dismiss(changes, step)
        elif order.verb == Verb.RETRY:
            _retry(changes, step, order)
        else:
            _cancel(changes, step)
        if order.verb in (Verb.UNDO, Verb.UNDO_AGAIN):
            _note_question(run, Question.UNDO, order)
        if order.verb in (Verb.RETRY, Verb.UNDO_AGAIN) and run.undo_status not in (None, UndoStatus.DONE):
            again[run.id] = run
    operations.retry_undos(changes, again.values())


def _hold(changes: Changes, step: LockedStep) -> None:
    run = step.run
    if run.status in LIVE and run.hold is None:
        run.hold = (Hold.PARENT if run.status == RunStatus.RUNNING else Hold.BOTH).value
        operations.pause(changes, step)


def _release(changes: Changes, step: LockedStep) -> None:
    if step.run.hold == Hold.PARENT:
        operations.resume(changes, step)
    step.run.hold = None


def _cancel(changes: Changes, step: LockedStep) -> None:
    """A child that has completed keeps its status, but is undone all the same. So is one that is being undone."""
    if step.run.status in CANCELLABLE and not step.run.is_undone:
        operations.cancel(changes, step)
    else:
        undo.begin(changes, step.run)


def _dismiss(changes: Changes, step: LockedStep) -> None:
    if step.status == StepStatus.FAILED and step.plan.has_children:
        abandon(changes, step, JobStatus.CANCELLED)
        changes.outbox.post_to_failed_children(step, Verb.DISMISS)


def _retry(changes: Changes, step: LockedStep, order: Entry) -> None:
    run = step.run
    if not step.obstacle:
        operations.reconfigure(changes, run, order.body)
    if run.status == RunStatus.CANCELLED or run.is_undone:
        _note_question(run, Question.REPLACEMENT, order)
        return
    _note_question(run, Question.RESULT, order)
    if run.status == RunStatus.FAILED and operations.can_retry(step):
        operations.retry(changes, step)


def _note_question(run: LockedRun, question: Question, order: Entry) -> None:
    run.question, run.asking_job_id, run.asking_token = question.value, order.job_id, order.token


def answer(changes: Changes) -> None:
    """Post the answer of each child that has one now. Call it after the transaction's last change to them."""
    ready = [run for run in changes.runs.values() if run.question and _can_answer(run)]
    at_fault = {run: step for run in ready if (step := _step_at_fault(changes, run))}
    spans = [(step.job_id(0), step.job_id(step.expanded)) for step in at_fault.values() if step.failed]
    causes = changes.jobs.read_each(_FIRST_FAILURE, ("first", "stop"), spans)
    for run in ready:
        verb, body = Verb.SUCCEEDED, ""
        if step := at_fault.get(run):
            found = [Failure(*columns) for _, *columns in causes[step.id]]
            verb, body = Verb.FAILED, json.dumps(_failure(step, found))
        elif run.question == Question.REPLACEMENT:
            verb, run.parent_job_id = Verb.REPLACE, None
        elif run.question == Question.RESULT:
            body = codec.join_state(run.contents.state)
        assert run.parent_id is not None
        changes.outbox.post(run.parent_id, verb, run.asking_job_id, run.asking_token, body)
        run.question = run.asking_job_id = run.asking_token = None


def _can_answer(run: LockedRun) -> bool:
    if run.contents is NOT_READ:  # Only a signal of the run is in this transaction, so nothing has changed.
        return False
    return run.status not in LIVE if run.question == Question.RESULT else run.undo_status != UndoStatus.RUNNING


def _step_at_fault(changes: Changes, run: LockedRun) -> LockedStep | None:
    """The step that makes the answer a failure, if it is one."""
    if run.question == Question.RESULT:
        return None if run.status == RunStatus.COMPLETED else changes.current_step(run)
    return next((step for step in changes.steps_of[run] if step.undo_mark == UndoMark.ACTIVE), None)


def _failure(step: LockedStep, first_failures: list[Failure]) -> Failure:
    """The cause itself, where a job is the cause, so that a parent groups its branches by what went wrong."""
    run, place = step.run, f"{step.run.name}, step {step.name}"
    if run.status == RunStatus.CANCELLED and run.question == Question.RESULT:
        if APPROVAL.has_cancelled(step):  # With a place of its own, it is not grouped with plain cancels.
            message = f"Run {run.id} was cancelled, because its approval {step.name!r} was rejected."
            return Failure("WorkflowCancelled", message, f"{run.name}, approval {step.name}")
        return Failure("WorkflowCancelled", f"Run {run.id} was cancelled.", place)
    if first_failures and step.status == StepStatus.FAILED and not step.obstacle:
        return first_failures[0]
    return Failure("WorkflowFailed", getattr(run, "error", "") or step.error or f"Run {run.id} has failed.", place)

"""What operators do to a run. Each waits for the run's lock, inside the caller's transaction."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import IntegrityError

from django_queuety import plans
from django_queuety.db import Session
from django_queuety.engine import operations, orders, undo, waits
from django_queuety.engine.advance import advance
from django_queuety.engine.events import steps_below
from django_queuety.engine.parking import park
from django_queuety.engine.record import record
from django_queuety.engine.schedule import finish
from django_queuety.exceptions import InvalidTransition
from django_queuety.kinds.approval import APPROVAL, Decision
from django_queuety.kinds.sleep import SLEEP
from django_queuety.kinds.waiting import Waiting
from django_queuety.models import Workflow
from django_queuety.store.changes import Changes
from django_queuety.store.lineage import is_left_behind
from django_queuety.store.rows import LOCKED_COLUMNS, LockedStep
from django_queuety.store.tables import RUNS, STEPS
from django_queuety.vocabulary import CANCELLABLE, LIVE, PAUSABLE, RESUMABLE, RETRYABLE, Hold, StepStatus, UndoStatus

_CURRENT = (
    f"SELECT NOW_US, {LOCKED_COLUMNS} FROM {RUNS} w JOIN {STEPS} s"
    " ON s.workflow_id = w.id AND s.number = w.current_number WHERE w.id = :run FOR NO KEY UPDATE OF w, s"
)


@contextmanager
def _operating(session: Session, run_id: int) -> Iterator[tuple[Changes, LockedStep]]:
    """Yields the changes and the run's current step."""
    with session.transaction():
        # Two statements, so that the second sees the step that whoever had the lock has moved on to.
        session.defer(f"SELECT 1 FROM {RUNS} WHERE id = :run FOR NO KEY UPDATE", run=run_id)
        found = session.query(_CURRENT, run=run_id)
        if not found:
            raise Workflow.why_missing(run_id)
        [(now, *row)] = found
        changes = Changes(session, now)
        [step] = changes.take([tuple(row)])
        if step.run.hold == Hold.DELETION:
            raise InvalidTransition(f"Run {run_id} is partly deleted. Delete it again, or run prune, to finish that.")
        yield changes, step
        undo.go_on(changes)
        orders.answer(changes)
        finish(changes)
        changes.write()


def _refusal(verb: str, step: LockedStep, why: str) -> InvalidTransition:
    return InvalidTransition(f"Cannot {verb} run {step.run.id}: {why}")


def _require(verb: str, step: LockedStep, allowed: tuple[str, ...]) -> None:
    if step.run.status not in allowed:
        options = " or ".join(filter(None, [", ".join(allowed[:-1]), allowed[-1]]))
        raise _refusal(verb, step, f"it is {step.run.status}, not {options}.")


def pause(session: Session, run_id: int) -> None:
    with _operating(session, run_id) as (changes, step):
        _require("pause", step, PAUSABLE)
        operations.pause(changes, step)


def resume(session: Session, run_id: int) -> None:
    with _operating(session, run_id) as (changes, step):
        _require("resume", step, RESUMABLE)
        run = step.run
        if run.hold == Hold.PARENT:
            raise _refusal("resume", step, f"it is held by its parent, run {run.parent_id}, which is paused or failed.")
        if run.hold == Hold.BOTH:
            run.hold = Hold.PARENT.value  # It goes on when its parent does.
        else:
            operations.resume(changes, step)


def cancel(session: Session, run_id: int) -> None:
    with _operating(session, run_id) as (changes, step):
        _require("cancel", step, CANCELLABLE)
        operations.cancel(changes, step)


def retry(session: Session, run_id: int) -> None:
    """Retry the run's failed undos, in any status, and a failed run itself unless it is a child or is undone."""
    try:
        with _operating(session, run_id) as (changes, step):
            run = step.run
            if step.obstacle:
                raise _refusal("retry", step, step.obstacle)
            operations.reconfigure(changes, run, plans.reconfigure(run.contents.definition))
            may_have_failed = run.undo_status not in (None, UndoStatus.DONE)
            has_retried_undos = may_have_failed and bool(operations.retry_undos(changes, [run]))
            if run.status in RETRYABLE and run.parent_id is None and operations.can_retry(step):
                operations.retry(changes, step)
                run.hold = Hold.KEY.value  # A later run may have had its key meanwhile, and may now be being undone.
                undo.release_followers(changes, [step])
            elif not has_retried_undos:
                _refuse_retry(session, step)
    except IntegrityError as error:
        raise InvalidTransition(f"Cannot retry run {run_id}: another live run now holds its unique_key.") from error


def _refuse_retry(session: Session, step: LockedStep) -> None:
    run = step.run
    if run.parent_id is not None and is_left_behind(session, run.id):
        can_undo = run.status in RETRYABLE and not run.is_undone and run.contents.plan.has_undo
        why = f"it is a child run, and nothing will retry it: run {run.root_id} no longer waits for it."
        raise _refusal("retry", step, f"{why} Cancelling it undoes its work." if can_undo else why)
    if run.parent_id is not None:
        raise _refusal("retry", step, f"it is a child run. Retry run {run.root_id}, which retries its children.")
    _require("retry", step, RETRYABLE)
    if run.is_undone:
        raise _refusal("retry", step, "its steps are undone when it fails. Dispatch a new run.")
    [(error,)] = session.query(f"SELECT error FROM {RUNS} WHERE id = :run", run=run.id)
    raise _refusal("retry", step, f"no job could help. {error}")


def wake(session: Session, run_id: int) -> None:
    with _operating(session, run_id) as (changes, step):
        _require_waiting(changes, "wake", step, SLEEP, "it is not asleep.")
        record(changes, waits.success(step, {}))
        advance(changes)


def decide(session: Session, run_id: int, decision: Decision, visit: int | None) -> None:
    verb = "approve" if decision.approved else "reject"
    with _operating(session, run_id) as (changes, step):
        otherwise = "it has no open approval."
        if step.running and any(below.kind is APPROVAL for below in steps_below([step.plan])):
            otherwise += " Its child runs have the approvals. Decide the one that you mean."
        _require_waiting(changes, verb, step, APPROVAL, otherwise)
        if step.deadline_us is not None and step.deadline_us <= changes.now:
            raise _refusal(verb, step, "its approval has timed out.")
        if visit is not None and visit != step.visit:
            raise _refusal(verb, step, f"its open approval is that of visit {step.visit}, not {visit}.")
        record(changes, waits.success(step, APPROVAL.output_of(step.plan, decision)))
        advance(changes)


def _require_waiting(changes: Changes, verb: str, step: LockedStep, kind: Waiting, otherwise: str) -> None:
    if step.run.status in LIVE and step.status == StepStatus.RUNNING and step.plan.kind is kind:
        # No worker may have looked at it yet, and none does while it is paused.
        undo.release_followers(changes, [step])
        park(changes, [step], even_if_paused=True)
        if step.running:
            return
    raise _refusal(verb, step, otherwise)

"""What operators do to a run. Each waits for the run's lock, inside the caller's transaction."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import IntegrityError

from django_queuety import completion, plans, signals
from django_queuety.db import Session
from django_queuety.engine.advance import end_run
from django_queuety.engine.messages import End
from django_queuety.engine.record import end_leases
from django_queuety.engine.schedule import finish
from django_queuety.engine.setbacks import ISOLATE_AFTER_LOSSES
from django_queuety.engine.steps import add_cleanup, add_signal, place
from django_queuety.engine.stop import abandon
from django_queuety.exceptions import InvalidTransition
from django_queuety.models import Workflow
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LOCKED_COLUMNS, LockedStep
from django_queuety.store.tables import JOBS, RUNS, STEPS
from django_queuety.vocabulary import (
    CANCELLABLE,
    PAUSABLE,
    RESUMABLE,
    RETRYABLE,
    WORK_READY,
    WORK_STOPPED,
    JobStatus,
    RunStatus,
    StepStatus,
)

_CURRENT = (
    f"SELECT NOW_US, {LOCKED_COLUMNS} FROM {RUNS} w JOIN {STEPS} s"
    " ON s.workflow_id = w.id AND s.number = w.current_number WHERE w.id = :run FOR NO KEY UPDATE OF w, s"
)
# A job that has had to run alone still does.
_REQUEUE = (
    f"UPDATE {JOBS} SET status = 'pending', due_us = :now, cause = NULL, failures = 0, deferrals = 0,"
    " interruptions = 0, abandonments = 0, suspicion = NULL,"
    f" losses = CASE WHEN losses < {ISOLATE_AFTER_LOSSES} THEN 0 ELSE {ISOLATE_AFTER_LOSSES} END WHERE "
)


@contextmanager
def _operating(
    session: Session, run_id: int, verb: str, allowed: tuple[str, ...]
) -> Iterator[tuple[Changes, LockedStep]]:
    """Yields the changes and the run's current step."""
    with session.transaction():
        # Two statements, so that the second sees the step that whoever had the lock has moved on to.
        session.defer(f"SELECT 1 FROM {RUNS} WHERE id = :run FOR NO KEY UPDATE", run=run_id)
        found = session.query(_CURRENT, run=run_id)
        if not found:
            raise Workflow.DoesNotExist(f"Workflow run {run_id} does not exist.")
        [(now, *row)] = found
        changes = Changes(session, now)
        [step] = changes.take([tuple(row)])
        if step.run.status not in allowed:
            options = " or ".join(filter(None, [", ".join(allowed[:-1]), allowed[-1]]))
            raise InvalidTransition(f"Cannot {verb} run {run_id}: it is {step.run.status}, not {options}.")
        yield changes, step
        finish(changes)
        changes.write()


def pause(session: Session, run_id: int) -> None:
    with _operating(session, run_id, "pause", PAUSABLE) as (changes, step):
        step.run.status = RunStatus.PAUSED.value
        changes.hints.add(WORK_STOPPED)


def resume(session: Session, run_id: int) -> None:
    with _operating(session, run_id, "resume", RESUMABLE) as (changes, step):
        step.run.status = RunStatus.RUNNING.value
        changes.hints.add(WORK_READY)


def cancel(session: Session, run_id: int) -> None:
    with _operating(session, run_id, "cancel", CANCELLABLE) as (changes, step):
        if step.status != StepStatus.SUCCEEDED:
            if step.atomic and step.running:
                end_leases(changes, step, End.RETURNED)  # Some may have committed, and count as successes.
                changes.hints.add(WORK_STOPPED)
            step.status, step.finished_us = StepStatus.CANCELLED.value, changes.now
            abandon(changes, step, JobStatus.CANCELLED)
        end_run(changes, step.run, RunStatus.CANCELLED)
        add_signal(changes, step, signals.workflow_cancelled)
        add_cleanup(changes, step)


def retry(session: Session, run_id: int) -> None:
    try:
        with _operating(session, run_id, "retry", RETRYABLE) as (changes, step):
            if step.obstacle:
                raise InvalidTransition(f"Cannot retry run {run_id}: {step.obstacle}")
            if not completion.can_retry(step.status, step.total, step.plan.needed):
                [(error,)] = session.query(f"SELECT error FROM {RUNS} WHERE id = :run", run=run_id)
                raise InvalidTransition(f"Cannot retry run {run_id}: no job could help. {error}")
            _reconfigure(step)
            _requeue(changes, step)
            step.run.status, step.run.error, step.run.finished_at = RunStatus.RUNNING.value, "", None
    except IntegrityError as error:
        raise InvalidTransition(f"Cannot retry run {run_id}: another live run now holds its unique_key.") from error


def _reconfigure(step: LockedStep) -> None:
    run = step.run
    run.replace_definition(plans.reconfigure(run.contents.definition))
    step.plan = plans.step_plan(run.contents.plan, step.kind, step.position)
    place(step, step.plan)


def _requeue(changes: Changes, step: LockedStep) -> None:
    """Make the failed branches due. Those that never started need nothing: they are still next in line."""
    if step.requeued:
        changes.session.defer(_REQUEUE + "step_id = :step AND due_us IS NOT NULL", now=changes.now, step=step.id)
    span = {"first": step.job_id(0), "stop": step.job_id(step.expanded)}
    changes.session.defer(_REQUEUE + "id >= :first AND id < :stop AND cause IS NOT NULL", now=changes.now, **span)
    step.status, step.failed, step.causes, step.error = StepStatus.RUNNING.value, 0, "", ""
    step.finished_us = step.deadline_us = step.unimportable_us = step.not_before_us = None
    step.retry_us = changes.now if step.requeued else None
    step.served_us = changes.now

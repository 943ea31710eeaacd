"""What operators do to a run. Each waits for the run's lock, inside the caller's transaction."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.apps import apps
from django.db import IntegrityError

from django_queuety import completion, definition, signals
from django_queuety.db import Session
from django_queuety.engine.advance import end_run
from django_queuety.engine.cache import ContentsCache
from django_queuety.engine.changes import LOCKED_COLUMNS, Changes
from django_queuety.engine.messages import End
from django_queuety.engine.record import ISOLATE_AFTER_LOSSES, end_leases
from django_queuety.engine.rows import JOBS, RUNS, STEPS, Contents, StepRow, new_revision
from django_queuety.engine.schedule import finish
from django_queuety.engine.steps import add_cleanup, add_signal
from django_queuety.engine.stop import abandon
from django_queuety.exceptions import InvalidTransition
from django_queuety.vocabulary import LIVE, WORK_READY, WORK_STOPPED, JobStatus, RunStatus, StepStatus

_CURRENT = (
    f"SELECT NOW_US, w.error, {LOCKED_COLUMNS} FROM {RUNS} w JOIN {STEPS} s"
    " ON s.workflow_id = w.id AND s.number = w.current_number WHERE w.id = :run FOR NO KEY UPDATE OF w, s"
)
_REQUEUE = (
    f"UPDATE {JOBS} SET status = 'pending', due_us = :now, cause = NULL, failures = 0, deferrals = 0,"
    " interruptions = 0, abandonments = 0,"
    f" losses = CASE WHEN losses < {ISOLATE_AFTER_LOSSES} THEN 0 ELSE {ISOLATE_AFTER_LOSSES} END WHERE "
)


@contextmanager
def _operating(session: Session, run_id: int, verb: str, *allowed: str) -> Iterator[tuple[Changes, StepRow, str]]:
    """Yields the changes, the run's current step and the run's error."""
    with session.transaction():
        # Two statements, so that the second sees the step that whoever had the lock has moved on to.
        session.defer(f"SELECT 1 FROM {RUNS} WHERE id = :run FOR NO KEY UPDATE", run=run_id)
        found = session.query(_CURRENT, run=run_id)
        if not found:
            raise apps.get_model("django_queuety", "Workflow").DoesNotExist(f"Workflow run {run_id} does not exist.")
        changes, cache = Changes(session, found[0][0]), ContentsCache()
        changes.take([found[0][2:]], cache)
        [step] = changes.steps.values()
        if step.run.status not in allowed:
            options = " or ".join(filter(None, [", ".join(allowed[:-1]), allowed[-1]]))
            raise InvalidTransition(f"Cannot {verb} run {run_id}: it is {step.run.status}, not {options}.")
        yield changes, step, found[0][1]
        finish(changes)
        changes.write(cache)


def pause(session: Session, run_id: int) -> None:
    with _operating(session, run_id, "pause", RunStatus.RUNNING) as (changes, step, _):
        step.run.status = RunStatus.PAUSED.value
        changes.hints.add(WORK_STOPPED)


def resume(session: Session, run_id: int) -> None:
    with _operating(session, run_id, "resume", RunStatus.PAUSED) as (changes, step, _):
        step.run.status = RunStatus.RUNNING.value
        changes.hints.add(WORK_READY)


def cancel(session: Session, run_id: int) -> None:
    with _operating(session, run_id, "cancel", *LIVE, RunStatus.FAILED) as (changes, step, _):
        if step.status != StepStatus.SUCCEEDED:
            if step.atomic and step.running:
                end_leases(changes, step, End.RETURNED)  # Some may have committed, and count as successes.
                changes.hints.add(WORK_STOPPED)
            step.status, step.finished_us = StepStatus.CANCELLED.value, changes.now
            abandon(changes, step, JobStatus.CANCELLED)
        end_run(changes, step, RunStatus.CANCELLED)
        add_signal(changes, step, signals.workflow_cancelled)
        add_cleanup(changes, step)


def retry(session: Session, run_id: int) -> None:
    try:
        with _operating(session, run_id, "retry", RunStatus.FAILED) as (changes, step, error):
            if not completion.can_retry(step.status, step.failed, step.total, step.plan.needed):
                raise InvalidTransition(f"Cannot retry run {run_id}: no job could help. {error}")
            _reconfigure(step)
            _requeue(changes, step)
            step.run.status = RunStatus.RUNNING.value
            step.run.extra |= {"error": "", "finished_at": None}
    except IntegrityError as error:
        raise InvalidTransition(f"Cannot retry run {run_id}: another live run now holds its unique_key.") from error


def _reconfigure(step: StepRow) -> None:
    run = step.run
    run.extra["definition"] = text = definition.reconfigure(run.contents.definition)
    run.contents, run.revision = Contents(text, run.contents.state), new_revision()
    step.plan = plan = run.contents.plan.step(step.position, step.kind)
    step.pool, step.queue, step.priority = plan.pool, plan.options.queue, plan.options.priority
    step.atomic = step.atomic or plan.atomic


def _requeue(changes: Changes, step: StepRow) -> None:
    """Make the failed branches due. Those that never started need nothing: they are still next in line."""
    if step.requeued:
        changes.session.defer(_REQUEUE + "step_id = :step AND due_us IS NOT NULL", now=changes.now, step=step.id)
    span = {"first": step.first_job, "stop": step.first_job + step.expanded}
    changes.session.defer(_REQUEUE + "id >= :first AND id < :stop AND cause IS NOT NULL", now=changes.now, **span)
    step.status, step.failed, step.causes, step.error = StepStatus.RUNNING.value, 0, "", ""
    step.finished_us = step.deadline_us = step.unimportable_us = step.not_before_us = None
    step.retry_us = step.served_us = changes.now

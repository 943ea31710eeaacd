"""Ending a run, and all that follows from that."""

from django.utils import timezone

from django_queuety import signals
from django_queuety.engine import undo
from django_queuety.engine.steps import add_signal
from django_queuety.kinds.on_failure import ON_FAILURE
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedRun, LockedStep
from django_queuety.vocabulary import WORK_STOPPED, Cleanup, RunStatus


def complete_run(changes: Changes, step: LockedStep) -> None:
    _end(changes, step.run, RunStatus.COMPLETED)
    add_signal(changes, step, signals.workflow_completed)


def fail_run(changes: Changes, step: LockedStep, error: str) -> None:
    run, plan = step.run, step.run.contents.plan
    _end(changes, run, RunStatus.FAILED)
    run.error = error
    add_signal(changes, step, signals.workflow_failed, error=error)
    if step.has_handlers_running:
        changes.hints.add(WORK_STOPPED)
    if plan.on_failure and not run.cleanup:
        run.cleanup = Cleanup.OWED.value
        step.argument = ON_FAILURE.argument_for(step, error)
    if plan.undo_on_failure:
        undo.begin(changes, run)


def cancel_run(changes: Changes, step: LockedStep) -> None:
    """The step's branches must have been ended."""
    _end(changes, step.run, RunStatus.CANCELLED)
    add_signal(changes, step, signals.workflow_cancelled)
    undo.begin(changes, step.run)


def _end(changes: Changes, run: LockedRun, status: RunStatus) -> None:
    run.status, run.finished_at, run.hold = status.value, timezone.now(), None
    changes.ended_runs.append(run)

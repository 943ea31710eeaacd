"""Cancelling, pausing, resuming and retrying a run that a transaction holds, with its current step.

An operator asks for these through `control`, and a parent through its child's inbox (`orders`).
"""

from collections.abc import Collection

from django_queuety import completion, plans
from django_queuety.engine import undo
from django_queuety.engine.endings import cancel_run
from django_queuety.engine.messages import End
from django_queuety.engine.record import end_leases
from django_queuety.engine.setbacks import ISOLATE_AFTER_LOSSES
from django_queuety.engine.steps import add_cleanup, place
from django_queuety.engine.stop import abandon
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedRun, LockedStep
from django_queuety.vocabulary import (
    WORK_READY,
    WORK_STOPPED,
    JobStatus,
    RunStatus,
    StepStatus,
    UndoMark,
    UndoStatus,
    Verb,
)


def pause(changes: Changes, step: LockedStep) -> None:
    step.run.status = RunStatus.PAUSED.value
    changes.hints.add(WORK_STOPPED)


def resume(changes: Changes, step: LockedStep) -> None:
    step.run.status = RunStatus.RUNNING.value
    changes.hints.add(WORK_READY)


def cancel(changes: Changes, step: LockedStep) -> None:
    if step.status != StepStatus.SUCCEEDED:
        if step.atomic and step.running and not step.is_parked:
            end_leases(changes, step, End.RETURNED)  # Some may have committed, and count as successes.
            changes.hints.add(WORK_STOPPED)
        step.status, step.finished_us = StepStatus.CANCELLED.value, changes.now
        abandon(changes, step, JobStatus.CANCELLED)
        if step.plan.has_children:
            changes.outbox.post_to_failed_children(step, Verb.CANCEL)
    cancel_run(changes, step)
    add_cleanup(changes, step)


def can_retry(step: LockedStep) -> bool:
    """Whether going on with a failed run could help."""
    is_open = not step.obstacle and not step.run.is_undone
    return is_open and completion.can_retry(step.status, step.total, step.plan.needed)


def reconfigure(changes: Changes, run: LockedRun, definition: str) -> None:
    run.replace_definition(definition)
    for step in changes.steps_of[run]:
        step.plan = plans.step_plan(run.contents.plan, step.kind, step.position)


def retry(changes: Changes, step: LockedStep) -> None:
    _retry_step(changes, step)
    step.run.status, step.run.error, step.run.finished_at = RunStatus.RUNNING.value, "", None


def retry_undos(changes: Changes, runs: Collection[LockedRun]) -> list[LockedRun]:
    """Returns the runs that had a failed undo."""
    undo.take_unfinished(changes, runs)
    steps = [step for run in runs for step in changes.steps_of[run] if step.undo_mark == UndoMark.ACTIVE]
    failed = [step for step in steps if step.status == StepStatus.FAILED]
    for step in failed:
        _retry_step(changes, step)
        step.run.undo_status = UndoStatus.RUNNING.value
    return [step.run for step in failed]


def _retry_step(changes: Changes, step: LockedStep) -> None:
    """Make the failed branches due. Those that never started need nothing: they are still next in line."""
    place(step, step.plan)
    changes.jobs.retry(step, changes.now, ISOLATE_AFTER_LOSSES)  # A job that has had to run alone still does.
    step.status, step.failed, step.causes, step.error = StepStatus.RUNNING.value, 0, "", ""
    step.finished_us = step.deadline_us = step.unimportable_us = step.not_before_us = None
    step.retry_us = changes.now if step.requeued else None
    step.served_us = changes.now

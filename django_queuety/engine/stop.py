"""Ending the branches that a step will not wait for: losers of a race, a cancelled run's, and late ones."""

from django_queuety.engine.changes import Changes
from django_queuety.engine.messages import End, Failure
from django_queuety.engine.record import cause_of, end_leases
from django_queuety.engine.rows import JOBS, StepRow
from django_queuety.engine.schedule import expand
from django_queuety.vocabulary import WORK_STOPPED, JobStatus, StepStatus

_EXPIRY_SLICE = 10_000  # Rows made in one transaction, so that it holds no lock for long.

_REQUEUED = "step_id = :step AND due_us IS NOT NULL"
_UNCLAIMED = "id >= :first AND id < :stop"


def abandon(changes: Changes, step: StepRow, status: JobStatus) -> None:
    """Give `status` to every branch with a row that has not ended. Late results will find no lease."""
    changes.write_jobs()
    if step.running:
        held = [step.held.held(token) for token in step.held.owners()]
        ids = [(step.first_job + index,) for indexes in held for index in indexes]
        changes.session.update(JOBS, ("id",), ids, status=status.value, finished_us=changes.now)
        changes.hints.add(WORK_STOPPED)
        for indexes in held:
            indexes.clear()
    _end_waiting(changes, step, "status = :status", status=status.value)
    step.running = 0


def expire(changes: Changes, step: StepRow) -> bool:
    """Fail the branches that the deadline has overtaken. False while some are left for the next transaction."""
    if step.status != StepStatus.RUNNING or step.deadline_us is None or step.deadline_us > changes.now:
        return True
    if step.verdict() or not step.total:
        return True
    failure = Failure("DeadlineExceeded", f"The step's deadline of {step.plan.options.deadline:g} s has passed.")
    if step.running:
        end_leases(changes, step, End.FATAL, failure)
        changes.hints.add(WORK_STOPPED)
        if step.verdict():  # Atomic handlers had committed in time.
            return True
    expand(changes, step, min(step.total, step.expanded + _EXPIRY_SLICE))
    changes.write_jobs()
    count, cause = step.requeued + step.expanded - step.next_index, cause_of(failure)
    _end_waiting(
        changes,
        step,
        "status = 'failed', cause = :cause, error_type = :kind, error_message = :message, finished_us = :now",
        cause=cause,
        kind=failure.error_type,
        message=failure.message,
        now=changes.now,
    )
    step.next_index = step.expanded
    step.failed += count
    step.result_bytes += count * len(failure.message)
    if count:
        step.count_failures(cause, count)
    return step.expanded == step.total


def _end_waiting(changes: Changes, step: StepRow, assignments: str, **params: object) -> None:
    sql = f"UPDATE {JOBS} SET due_us = NULL, {assignments} WHERE "
    if step.requeued:
        changes.session.defer(sql + _REQUEUED, step=step.id, **params)
    if step.next_index < step.expanded:
        first = step.first_job
        changes.session.defer(sql + _UNCLAIMED, first=first + step.next_index, stop=first + step.expanded, **params)
    step.retry_us = None

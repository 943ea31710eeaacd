"""Ending the branches that a step will not wait for: losers of a race, a cancelled run's, and late ones."""

from django_queuety.engine.changes import Changes, Dismissal
from django_queuety.engine.messages import End, Failure
from django_queuety.engine.record import cause_of, end_leases
from django_queuety.engine.rows import StepRow
from django_queuety.engine.schedule import expand
from django_queuety.vocabulary import WORK_STOPPED, JobStatus, StepStatus

_EXPIRY_SLICE = 10_000  # Rows made in one transaction, so that it holds no lock for long.


def abandon(changes: Changes, step: StepRow, status: JobStatus) -> None:
    """Give `status` to every branch with a row that has not ended. Late results will find no lease."""
    for token in step.held.owners():
        held, first = step.held.held(token), step.first_job
        changes.dismissal(status=status.value, finished_us=changes.now).ids.extend(first + index for index in held)
        changes.hints.add(WORK_STOPPED)
        held.clear()
    _end_waiting(step, changes.dismissal(status=status.value))
    step.running = 0


def expire(changes: Changes, step: StepRow) -> bool:
    """Fail the branches that the deadline has overtaken. False while some are left for the next transaction."""
    if step.deadline_us is None or step.deadline_us > changes.now or not step.is_unfinished:
        return True
    if step.verdict() or not step.total:
        return True
    failure = Failure("DeadlineExceeded", f"The step's deadline of {step.plan.options.deadline:g} s has passed.")
    if step.running:
        end_leases(changes, step, End.FATAL, failure)
        changes.hints.add(WORK_STOPPED)
        if step.status == StepStatus.FAILED or step.verdict():  # The latter if atomic handlers had committed in time.
            return True
    expand(changes, step, min(step.total, step.expanded + _EXPIRY_SLICE))
    count, cause = step.requeued + step.expanded - step.next_index, cause_of(failure)
    error = {"cause": cause, "error_type": failure.error_type, "error_message": failure.message}
    _end_waiting(step, changes.dismissal(status=JobStatus.FAILED.value, finished_us=changes.now, **error))
    step.next_index = step.expanded
    step.failed += count
    step.result_bytes += count * len(failure.message)
    if count:
        step.count_failures(cause, count)
    return step.expanded == step.total


def _end_waiting(step: StepRow, dismissal: Dismissal) -> None:
    if step.requeued:
        dismissal.requeued_of.append(step.id)
    dismissal.ids.extend(range(step.first_job + step.next_index, step.first_job + step.expanded))
    step.retry_us = None

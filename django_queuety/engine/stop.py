"""Ending the branches that a step will not wait for: losers of a race, a cancelled run's, and late ones."""

from django_queuety.engine.messages import End, Failure
from django_queuety.engine.record import end_leases
from django_queuety.engine.schedule import expand
from django_queuety.engine.setbacks import Setback, cause_of
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedStep
from django_queuety.vocabulary import WORK_STOPPED, JobStatus, StepStatus

_EXPIRY_SLICE = 10_000  # Rows made in one transaction, so that it holds no lock for long.


def abandon(changes: Changes, step: LockedStep, status: JobStatus) -> None:
    """Give `status` to every branch with a row that has not ended. Late results will find no lease."""
    for token in step.live_leases.owners():
        held = step.live_leases.held(token)
        changes.jobs.update_all(map(step.job_id, held), status=status.value, finished_us=changes.now)
        changes.hints.add(WORK_STOPPED)
        held.clear()
    _end_waiting(changes, step, status=status.value)
    step.running = 0


def is_overdue(step: LockedStep, now: int) -> bool:
    """Whether its deadline has passed, and has something to fail."""
    if step.deadline_us is None or step.deadline_us > now or not step.is_unfinished:
        return False
    return step.total > 0 and not step.verdict()


def expire(changes: Changes, step: LockedStep) -> list[Setback]:
    """Fail the branches that the deadline has overtaken. In a very wide step, some are left for the next call."""
    failure = Failure("DeadlineExceeded", f"The step's deadline of {step.plan.options.deadline or 0:g} s has passed.")
    setbacks = _expire_running(changes, step, failure) if step.running else []
    # The step has succeeded after all if enough atomic handlers had committed in time.
    if step.status == StepStatus.FAILED or step.obstacle or step.verdict():
        return setbacks
    expand(changes, step, min(step.total, step.expanded + _EXPIRY_SLICE))
    count, cause = step.requeued + step.expanded - step.next_index, cause_of(failure)
    error = {"cause": cause, "error_type": failure.error_type, "error_message": failure.message}
    _end_waiting(changes, step, status=JobStatus.FAILED.value, finished_us=changes.now, **error)
    step.next_index = step.expanded
    step.failed += count
    step.result_bytes += count * len(failure.message)
    if count:
        step.count_failures(cause, count)
    return setbacks


def is_expiring(step: LockedStep, now: int) -> bool:
    """Whether `expire` has left branches for its next call. The step is not judged until they have all failed."""
    return is_overdue(step, now) and step.expanded < step.total and not step.obstacle


def _expire_running(changes: Changes, step: LockedStep, failure: Failure) -> list[Setback]:
    """They fail at once. But until their workers say that the handlers have stopped, they still take up room."""
    leases = step.live_leases
    still_running = {
        token: (worker, leases.held(token) - step.reported_late) for token, worker in leases.owners().items()
    }
    setbacks = end_leases(changes, step, End.FATAL, failure)
    for token, (worker, indexes) in still_running.items():
        step.stopping_leases.add(token, worker, indexes)
    changes.hints.add(WORK_STOPPED)
    return setbacks


def _end_waiting(changes: Changes, step: LockedStep, **values: object) -> None:
    if step.requeued:
        changes.jobs.update_requeued(step, due_us=None, **values)
    changes.jobs.update_all(range(step.job_id(step.next_index), step.job_id(step.expanded)), **values)
    step.retry_us = None

"""Ending the branches that a step will not wait for: losers of a race, a cancelled run's, and late ones."""

from django_queuety.engine.messages import End, Failure
from django_queuety.engine.record import end_leases
from django_queuety.engine.schedule import expand
from django_queuety.engine.setbacks import Setback, cause_of
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedStep
from django_queuety.vocabulary import WORK_STOPPED, JobStatus, StepStatus, Verb

_EXPIRY_SLICE = 10_000  # Rows made in one transaction, so that it holds no lock for long.


def abandon(changes: Changes, step: LockedStep, status: JobStatus) -> None:
    """Give `status` to every branch with a row that has not ended. Late results will find no lease."""
    # No undo may overtake a handler. An atomic handler that has not committed by now never will.
    is_awaited = step.run.contents.plan.awaits_handlers if status == JobStatus.CANCELLED else step.plan.has_undo
    _stop_running(changes, step, awaited=is_awaited and not step.atomic)
    for token in step.live_leases.owners():
        held = step.live_leases.held(token)
        changes.jobs.update_all(map(step.job_id, held), status=status.value, finished_us=changes.now)
        held.clear()
    _end_waiting(changes, step, status=status.value)
    step.running = 0


def _stop_running(changes: Changes, step: LockedStep, *, awaited: bool) -> None:
    """Tell whoever has its running branches. If `awaited`, handlers count until their workers say they have stopped."""
    leases = step.live_leases
    if step.running and step.plan.has_children:
        changes.outbox.post_to_children(step, leases.all_held(), Verb.CANCEL)
    elif step.running and not step.is_parked:
        changes.hints.add(WORK_STOPPED)
        for token, worker in leases.owners().items() if awaited else ():
            step.stopping_leases.add(token, worker, leases.held(token) - step.late.keys())


def keep_late_outcomes(changes: Changes, steps: list[LockedStep]) -> None:
    """Note for their undos that these handlers ran, and what they returned."""
    steps = [step for step in steps if step.late and step.plan.undo and not step.atomic and not step.is_parked]
    if steps:
        changes.jobs.write()  # These jobs may have been ended just now.
    for step in steps:
        for index, outcome in step.late.items():
            if outcome.output is not None:
                changes.jobs.update(("id", "stored_output"), [(step.job_id(index), outcome.output)], has_run=True)
            elif outcome.may_have_run:
                changes.jobs.update_all([step.job_id(index)], has_run=True)


def is_overdue(step: LockedStep, now: int) -> bool:
    """Whether its deadline has passed, and has something to fail."""
    if step.deadline_us is None or step.deadline_us > now or not step.is_unfinished:
        return False
    # The time of a step that waits is its kind's business: see `waits`.
    return step.total > 0 and not step.verdict() and step.plan.kind.waits_for is None


def expire(changes: Changes, step: LockedStep) -> list[Setback]:
    """Fail the branches that the deadline has overtaken. In a very wide step, some are left for the next call."""
    failure = Failure("DeadlineExceeded", f"The step's deadline of {step.plan.options.deadline or 0:g} s has passed.")
    _stop_running(changes, step, awaited=True)
    setbacks = end_leases(changes, step, End.FATAL, failure)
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


def _end_waiting(changes: Changes, step: LockedStep, **values: object) -> None:
    if step.requeued and step.plan.has_children:  # A retry has made them due, and their children have not heard of it.
        changes.outbox.post_to_children(step, changes.jobs.requeued_indexes(step), Verb.CANCEL)
    if step.requeued:
        changes.jobs.update_requeued(step, due_us=None, **values)
    changes.jobs.update_all(range(step.job_id(step.next_index), step.job_id(step.expanded)), **values)
    step.retry_us = None

"""When a step next needs a worker. Every transition ends here, so no live step is ever left unscheduled."""

from django_queuety.engine.changes import Changes
from django_queuety.engine.rows import StepRow
from django_queuety.units import to_us
from django_queuety.vocabulary import WORK_READY, JobStatus, StepStatus

# Up to this width every branch has a row. In a wider step, a branch gets its row when it is claimed.
NARROW = 500

_UNSTARTED: dict[str, str] = {
    StepStatus.RUNNING: JobStatus.PENDING.value,
    StepStatus.FAILED: JobStatus.PENDING.value,
    StepStatus.SUCCEEDED: JobStatus.SUPERSEDED.value,
    StepStatus.CANCELLED: JobStatus.CANCELLED.value,
}


def room(step: StepRow) -> int:
    """How many more of its branches may run at once."""
    needed = step.plan.needed
    if needed is not None and step.committed >= needed:
        return 0  # The race is won, and the winners' workers have yet to say so.
    return (step.plan.options.concurrency or step.total) - step.running


def schedule(step: StepRow, now: int) -> None:
    """Set `ready` and `wake_us` from the rest of the row."""
    step.ready, times = False, []
    if step.may_start:
        earliest = max(now, step.not_before_us or now)
        deadline = step.plan.options.deadline
        if deadline is not None and step.deadline_us is None:
            step.deadline_us = earliest + to_us(deadline)
        due = now if step.next_index < step.total else step.retry_us
        if not step.claims and step.verdict() is not None:
            times.append(earliest)  # It needs no job, only a worker to judge it.
        elif due is not None and room(step) > 0:
            step.ready = max(due, earliest) <= now and (step.deadline_us is None or step.deadline_us > now)
            if not step.ready:
                times.append(max(due, earliest))
    if step.deadline_us is not None and step.is_unfinished:
        times.append(step.deadline_us)
    step.wake_us = min(times, default=None)


def finish(changes: Changes) -> None:
    """The last act of every transition, before its rows are written."""
    for step in changes.steps.values():
        schedule(step, changes.now)
        if step.ready and not step.was_ready:
            changes.hints.add(WORK_READY)
        fill_narrow(changes, step)


def fill_narrow(changes: Changes, step: StepRow) -> None:
    if step.expanded < step.total <= NARROW and (step.claims or step.status != StepStatus.FAILED):
        expand(changes, step, step.total)


def expand(changes: Changes, step: StepRow, stop: int) -> None:
    """Give rows to the branches before `stop` that have none."""
    first, status = step.first_job, _UNSTARTED[step.status]
    items = step.items(step.expanded, stop)
    changes.idle_jobs += [(first + n, step.id, n, status, item) for n, item in enumerate(items, step.expanded)]
    step.result_bytes += sum(map(len, items))
    step.expanded = stop

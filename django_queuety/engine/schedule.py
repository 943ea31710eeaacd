"""When a step next needs a worker. Every transition ends here, so no live step is ever left unscheduled."""

from typing import NamedTuple

from django_queuety.kinds import Role
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedStep
from django_queuety.units import to_us
from django_queuety.vocabulary import WORK_READY, Hold, JobStatus, RunStatus, StepStatus, Verb, Wait

# Up to this width every branch has a row. In a wider step, a branch gets its row when it is claimed.
NARROW = 500

_UNSTARTED: dict[str, str] = {
    StepStatus.RUNNING: JobStatus.PENDING.value,
    StepStatus.FAILED: JobStatus.PENDING.value,
    StepStatus.SUCCEEDED: JobStatus.SUPERSEDED.value,
    StepStatus.CANCELLED: JobStatus.CANCELLED.value,
}


class _Need(NamedTuple):
    """What a step wants from the workers."""

    ready: bool = False
    waits_for: Wait | None = None
    wake_us: int | None = None


_NOTHING, _READY = _Need(), _Need(ready=True)


def room(step: LockedStep) -> int:
    """How many more of its branches may run at once."""
    needed, concurrency = step.plan.needed, step.plan.options.concurrency
    if needed is not None and step.committed >= needed:
        return 0  # The race is won, and the winners' workers have yet to say so.
    if concurrency is None:
        return step.total - step.running
    return concurrency - step.running - len(step.stopping_leases.all_held())


def schedule(step: LockedStep, now: int) -> None:
    """Set `ready`, `waits_for` and `wake_us` from the rest of the row."""
    if step.status != StepStatus.RUNNING:
        need = _NOTHING
    elif hold := _hold(step):
        need = _Need(waits_for=hold, wake_us=step.served_us if hold is Wait.KEY else None)
    else:
        need = _need(step, now)
    if step.is_parked and need.ready:  # Any worker can park its branches, whatever its queues and slots.
        need = _Need(waits_for=_parked_for(step), wake_us=now)
    step.ready, step.wake_us = need.ready, need.wake_us
    step.waits_for = need.waits_for and need.waits_for.value
    if need.waits_for is not Wait.TURN:
        step.gate = None
    # A deadline runs on through a pause. A wait that runs out meanwhile ends only once the run may go on.
    if step.deadline_us is not None and step.is_unfinished and (step.may_start or not step.plan.kind.waits_for):
        step.ready = step.ready and step.deadline_us > now
        step.wake_us = step.deadline_us if step.wake_us is None else min(step.wake_us, step.deadline_us)


def may_park(step: LockedStep, now: int, even_if_paused: bool) -> bool:
    """Whether a parked step has branches to start now."""
    hold = _hold(step)
    is_held = hold is not None and not (even_if_paused and hold is Wait.PAUSED)
    if step.status != StepStatus.RUNNING or is_held or not _need(step, now).ready:
        return False
    return step.deadline_us is None or step.deadline_us > now


def _parked_for(step: LockedStep) -> Wait | None:
    return Wait.CHILDREN if step.plan.has_children else step.plan.kind.waits_for


def _hold(step: LockedStep) -> Wait | None:
    """What keeps every job of a running step from starting. This is the one rule for it: others read `waits_for`."""
    if step.plan.kind.role is Role.ASIDE:
        return None
    if step.run.status != RunStatus.RUNNING:
        return Wait.PAUSED
    if step.run.hold == Hold.KEY:
        return Wait.KEY
    return Wait.CLEANUP if step.run.cleanup else None


def _need(step: LockedStep, now: int) -> _Need:
    earliest = max(now, step.not_before_us or now)
    if step.deadline_us is None and step.plan.options.deadline is not None:
        step.deadline_us = earliest + to_us(step.plan.options.deadline)
    is_delayed = earliest > now and step.not_before_us == step.started_us
    if step.verdict() is not None:  # It needs no job, only a worker to judge it.
        return _Need(waits_for=Wait.DELAY, wake_us=earliest) if is_delayed else _Need(wake_us=now)
    due = now if step.next_index < step.total else step.retry_us
    if due is None or (step.is_parked and room(step) <= 0):
        return _Need(waits_for=_parked_for(step)) if step.is_parked else _NOTHING
    if room(step) <= 0:
        return _Need(waits_for=Wait.CONCURRENCY) if step.plan.options.concurrency else _NOTHING
    if due > earliest:
        return _Need(waits_for=Wait.BACKOFF, wake_us=due)
    if step.gate is not None:
        return _Need(waits_for=Wait.TURN)  # Its gate will call it.
    if earliest > now:
        return _Need(waits_for=Wait.DELAY if is_delayed else Wait.TURN, wake_us=earliest)
    return _READY


def finish(changes: Changes) -> None:
    """The last act of every transition, before its rows are written."""
    changes.number_steps()
    for step in changes.steps.values():
        schedule(step, changes.now)
        if (step.ready and not step.was_ready) or step.wake_us == changes.now:
            changes.hints.add(WORK_READY)
        if step.is_parked and step.running and step.may_start != step.could_start:
            _pass_hold_on(changes, step)
        fill_narrow(changes, step)


def _pass_hold_on(changes: Changes, step: LockedStep) -> None:
    if step.plan.has_children:
        changes.outbox.post_to_children(
            step, step.live_leases.all_held(), Verb.RELEASE if step.may_start else Verb.HOLD
        )
    elif step.may_start:
        changes.outbox.post(step.run.id, Verb.LOOK)  # Its event may have come while it was held.


def fill_narrow(changes: Changes, step: LockedStep) -> None:
    if step.expanded < step.total <= NARROW and step.status != StepStatus.FAILED and not step.obstacle:
        expand(changes, step, step.total)


def expand(changes: Changes, step: LockedStep, stop: int) -> None:
    """Give rows to the branches before `stop` that have none."""
    first, status = step.job_id(0), _UNSTARTED[step.status]
    items = step.items(step.expanded, stop)
    rows = [(first + index, step.id, index, status, item) for index, item in enumerate(items, step.expanded)]
    changes.jobs.insert(("id", "step_id", "index", "status", "stored_item"), rows)
    step.result_bytes += sum(map(len, items))
    step.expanded = stop

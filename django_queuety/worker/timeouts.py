"""Stopping jobs that have passed their timeout or their step's deadline.

The child is asked first. An async job is cancelled there. A thread cannot be stopped, so its process is
condemned: it takes no more jobs, and is killed once the others have ended. A child that does not answer
is frozen, and then nobody can tell a slow job from its victim.
"""

from django_queuety.engine.messages import End, Failure
from django_queuety.runner.failures import timed_out
from django_queuety.units import SECOND, to_us
from django_queuety.vocabulary import Pool
from django_queuety.worker.lease_part import LeasePart
from django_queuety.worker.process import ChildProcess, Overdue
from django_queuety.worker.slots import JobKey

_ANSWER_US = SECOND
_CANCEL_US = SECOND  # For an async job to finish its clean-up.
_CLOCK_SLACK_US = SECOND // 10


def is_timed(part: LeasePart) -> bool:
    return (part.revoked and part.deadline_us is not None) or part.assignment.plan.has_timeout


def interrupt_overdue(child: ChildProcess, now: int) -> None:
    if not any(map(is_timed, child.parts.values())):
        return
    for job, started in child.slots.taken().items():
        part = child.parts.get(job[0])
        if part and started and job[1] in part.pending and job not in child.overdue:
            timeout = part.assignment.plan.handler(job[1]).options.timeout
            expired = part.revoked and part.deadline_us is not None and part.deadline_us < now + _CLOCK_SLACK_US
            if expired or (timeout is not None and now - started > to_us(timeout)):
                child.overdue[job] = Overdue(now)
                child.outbox.append(("interrupt", job, part.pool))


def is_frozen(child: ChildProcess, now: int) -> bool:
    return any(entry.verdict is None and now - entry.asked_us > _ANSWER_US for entry in child.overdue.values())


def must_be_killed(child: ChildProcess, now: int) -> bool:
    return any(
        entry.verdict and (child.parts[key].pool != Pool.ASYNC or now - entry.asked_us > _CANCEL_US)
        for (key, _), entry in child.overdue.items()
    )


def after_freeze(child: ChildProcess) -> dict[JobKey, tuple[End, Failure]]:
    """The ends of the jobs that a frozen child had started. One that was alone in it has simply timed out."""
    started = child.slots.taken().keys() & set(child.jobs())
    lost = Failure("WorkerLost", "Its process froze while a job was overdue, and was killed.")
    ends = {}
    for job in started:
        if job in child.overdue:
            failure = timed_out(child.parts[job[0]].assignment.plan.handler(job[1]))
            ends[job] = child.overdue[job].verdict or (End.FAILED if len(started) == 1 else End.FROZEN, failure)
        else:
            ends[job] = End.CRASHED, lost
    return ends

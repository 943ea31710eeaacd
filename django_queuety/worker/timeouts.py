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
from django_queuety.worker.protocol import Interrupt, Interrupted, Verdict
from django_queuety.worker.slots import JobKey

_ANSWER_US = SECOND
_CANCEL_US = SECOND  # For an async job to finish its clean-up.
_CLOCK_SLACK_US = SECOND // 10


def is_timed(part: LeasePart) -> bool:
    return (part.revoked and part.deadline_us is not None) or part.assignment.plan.has_timeout


def recall(child: ChildProcess, part: LeasePart, now: int, *, revoke: bool) -> None:
    """Recall a part. If its deadline has revoked it, its running jobs are overdue from this moment."""
    was_revoked = part.revoked
    child.recall(part, revoke=revoke)
    if not was_revoked and _is_expired(part, now):
        interrupt_overdue(child, now)


def interrupt_overdue(child: ChildProcess, now: int) -> None:
    if not any(map(is_timed, child.parts.values())):
        return
    for job, started in child.running().items():
        part = child.parts[job.lease]
        timeout = part.assignment.plan.handler(job.index).options.timeout
        too_long = timeout is not None and now - started > to_us(timeout)
        if (too_long or _is_expired(part, now)) and job not in child.overdue:
            child.overdue[job] = Overdue(now)
            # It goes ahead of a recall. A job that heard of that first could end as if it had left nothing running.
            child.outbox.insert(0, Interrupt(job, part.pool))


def take_answer(child: ChildProcess, answer: Interrupted) -> None:
    if overdue := child.overdue.get(answer.job):
        overdue.verdict = answer.verdict or overdue.verdict
        if overdue.verdict is None:
            del child.overdue[answer.job]  # It ended just before, and its result is on the way.


def is_frozen(child: ChildProcess, now: int) -> bool:
    return any(entry.verdict is None and now - entry.asked_us > _ANSWER_US for entry in child.overdue.values())


def must_be_killed(child: ChildProcess, now: int) -> bool:
    for job, entry in child.overdue.items():
        may_yet_stop = child.parts[job.lease].pool == Pool.ASYNC and now - entry.asked_us <= _CANCEL_US
        if entry.lingering or (entry.verdict and not may_yet_stop):
            return True
    return False


def after_freeze(child: ChildProcess) -> dict[JobKey, Verdict]:
    """The ends of the jobs that a frozen child had started. One that was alone in it has simply timed out."""
    jobs, verdicts = child.in_slots(), {}
    lost = Verdict(End.CRASHED, Failure("WorkerLost", "Its process froze while a job was overdue, and was killed."))
    for job in jobs:
        if job in child.overdue:
            failure = timed_out(child.parts[job.lease].assignment.plan.handler(job.index))
            verdicts[job] = Verdict(End.FAILED if len(jobs) == 1 else End.FROZEN, failure)
        else:
            verdicts[job] = lost
    return verdicts


def _is_expired(part: LeasePart, now: int) -> bool:
    return part.revoked and part.deadline_us is not None and part.deadline_us < now + _CLOCK_SLACK_US

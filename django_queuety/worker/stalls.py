"""Naming the jobs that keep their neighbours from running."""

import logging

from django_queuety.blockers import Blocked, Blocker
from django_queuety.text import printable
from django_queuety.units import SECOND
from django_queuety.worker.process import ChildProcess, Stall
from django_queuety.worker.protocol import LoopBlocked
from django_queuety.worker.slots import JobKey

logger = logging.getLogger("django_queuety")

_QUIET_US = 30 * SECOND  # For this long after a handler is named, its next stalls are not logged.
_MOST_NAMED = 10


def blockers_in(child: ChildProcess) -> list[Blocker]:
    """A child can say which job is on its loop. Nobody can ask a process whose GIL is held, so all are suspects."""
    stall = child.stall
    if stall is None or not stall.lasting:
        return []
    if stall.blocks == Blocked.PROCESS:
        jobs = sorted(child.in_slots())
    else:
        report = _loop_report(child, stall)
        jobs = [report.job] if report and report.job and child.has(report.job) else []
    return [_blocker(child, stall, job, certain=len(jobs) == 1) for job in jobs]


def _blocker(child: ChildProcess, stall: Stall, job: JobKey, *, certain: bool) -> Blocker:
    step = child.parts[job.lease].assignment
    handler = step.plan.handler(job.index).path
    return Blocker(
        step.workflow_id, step.step_id, step.name, job.index, handler, child.pid, stall.blocks, stall.since_us, certain
    )


def _loop_report(child: ChildProcess, stall: Stall) -> LoopBlocked | None:
    """What the child has said about this very stall."""
    report = child.loop_report
    return report if report and report.since_us == stall.since_us else None


class StallLog:
    def __init__(self) -> None:
        self._quiet_until_us: dict[frozenset[str], int] = {}  # By the handlers that were named.

    def write(self, child: ChildProcess, now: int) -> None:
        """Log a lasting stall once. One that falls in a quiet time is logged afterwards, if it is still there."""
        stall = child.stall
        if stall is None or not stall.lasting or stall.logged:
            return
        report = _loop_report(child, stall)
        if stall.blocks == Blocked.LOOP and report is None:
            return  # The loop is busy with many jobs, and no one of them is to blame.
        blockers = blockers_in(child)
        handlers = frozenset(blocker.handler for blocker in blockers)
        self._quiet_until_us = {key: until for key, until in self._quiet_until_us.items() if until > now}
        if handlers in self._quiet_until_us:
            return
        stall.logged, self._quiet_until_us[handlers] = True, now + _QUIET_US
        if stall.blocks == Blocked.LOOP and report:
            logger.warning(
                "The event loop of process %s is blocked by %s, at %s. Other async jobs there must wait for it. "
                "Move the blocking call to sync_to_async, or make the handler a def.",
                child.pid,
                _name(blockers, nobody="code that belongs to no running job"),
                printable(report.place),
            )
        else:
            logger.warning(
                "Process %s does not answer, as when a handler holds the GIL. It is running %s.",
                child.pid,
                _name(blockers, nobody="no job"),
            )


def _name(blockers: list[Blocker], nobody: str) -> str:
    names = "; ".join(map(str, blockers[:_MOST_NAMED]))
    if len(blockers) <= 1:
        return names or nobody
    unnamed = len(blockers) - _MOST_NAMED
    return f"{len(blockers)} jobs, and any may be the cause: {names}" + (f"; and {unnamed} more" if unnamed > 0 else "")

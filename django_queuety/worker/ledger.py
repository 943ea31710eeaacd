"""Reporting each job that a child was given exactly once, and only when its handler has stopped."""

from collections.abc import Callable, Iterable, Mapping

from django_queuety.engine.messages import End, LeaseKey, Outcome, to_outcome
from django_queuety.units import monotonic_us
from django_queuety.vocabulary import Pool
from django_queuety.worker.lease_part import LeasePart
from django_queuety.worker.process import ChildProcess
from django_queuety.worker.protocol import LoopBlocked, Results, Verdict
from django_queuety.worker.slots import JobKey

Report = Callable[[LeasePart, list[Outcome]], None]

_HANDED_BACK = Verdict(End.RETURNED, None)


class Ledger:
    def __init__(self, report: Report) -> None:
        self._report = report

    def take_results(self, child: ChildProcess, results: Results) -> None:
        """A job that was taken back has been reported already, so what the child says of it is dropped."""
        for key, packed in results.outcomes.items():
            if part := child.parts.get(key):
                outcomes = [outcome for outcome in map(to_outcome, packed) if outcome.index in part.pending]
                child.note_outcomes(outcomes)
                if child.overdue:
                    outcomes = [outcome for outcome in outcomes if _has_stopped(child, key, outcome)]
                self._settle(child, part, outcomes)

    def take_back_late(self, child: ChildProcess, now: int) -> None:
        """A job that has had no slot by its time can no longer start. A stalled child could not say so."""
        for part in [part for part in child.parts.values() if part.is_late(now)]:
            indexes = child.without_slot(part)
            # Once one receiver of a signal has started, the others may start however late it is.
            if part.pool != Pool.SIGNAL or len(indexes) == part.size:
                self._take_back(child, part, indexes)

    def take_back_blocked(self, child: ChildProcess, report: LoopBlocked) -> None:
        """These jobs have a slot, but the child has given them up and cannot report that until its loop runs."""
        for job in child.preparing():
            if job.lease in report.recalled:
                self._take_back(child, child.parts[job.lease], [job.index])

    def close_account(self, child: ChildProcess, verdicts: Mapping[JobKey, Verdict]) -> None:
        """The child is dead. Its overdue jobs have timed out, and the blameless rest is handed back."""
        verdicts = {**verdicts, **{job: entry.verdict for job, entry in child.overdue.items() if entry.verdict}}
        now = monotonic_us()
        unstarted = {JobKey(key, index) for key, part in child.parts.items() for index in child.without_slot(part)}
        for job in sorted(child.jobs()):
            part, (end, failure) = child.parts[job.lease], verdicts.get(job, _HANDED_BACK)
            # A job that is handed back with no start is never undone, so one that may have run must have a start.
            started = part.given_us if end == End.RETURNED and job not in unstarted else None
            self._report(part, [Outcome(job.index, end, failure, started, now)])
        child.parts.clear()

    def hand_back(self, part: LeasePart, indexes: Iterable[int]) -> None:
        """For jobs that no child was given."""
        if outcomes := _returned(indexes):
            self._report(part, outcomes)

    def _take_back(self, child: ChildProcess, part: LeasePart, indexes: list[int]) -> None:
        outcomes = _returned(indexes)
        child.note_outcomes(outcomes)
        self._settle(child, part, outcomes)

    def _settle(self, child: ChildProcess, part: LeasePart, outcomes: list[Outcome]) -> None:
        if outcomes:
            part.pending.difference_update([outcome.index for outcome in outcomes])
            if not part.pending:
                del child.parts[part.key]
            self._report(part, outcomes)


def _returned(indexes: Iterable[int]) -> list[Outcome]:
    now = monotonic_us()
    return [Outcome(index, End.RETURNED, finished_us=now) for index in indexes]


def _has_stopped(child: ChildProcess, lease: LeaseKey, outcome: Outcome) -> bool:
    """An overdue job has not stopped while something that it started may still be running."""
    job = JobKey(lease, outcome.index)
    if (overdue := child.overdue.get(job)) is None:
        return True
    if outcome.end in (End.FAILED, End.FROZEN) and child.subprocesses():
        overdue.verdict = overdue.verdict or Verdict(outcome.end, outcome.payload)
        overdue.lingering = True
        return False
    del child.overdue[job]
    if not child.overdue:
        child.kill_at_us = None  # It has stopped by itself, so its neighbours may take their time.
    return True

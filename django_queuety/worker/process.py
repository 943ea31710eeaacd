"""The coordinator's handle on one child."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import psutil

from django_queuety.blockers import Blocked
from django_queuety.engine.messages import AssignmentKey, Branch, LeaseKey, Outcome
from django_queuety.units import SECOND
from django_queuety.vocabulary import Pool
from django_queuety.worker.allotment import SLOT
from django_queuety.worker.janitor import kill_group, kill_tree
from django_queuety.worker.launch import Launched
from django_queuety.worker.lease_part import LeasePart
from django_queuety.worker.protocol import Forget, Learn, LoopBlocked, Order, Recall, Run, Verdict
from django_queuety.worker.slots import STALL_US, JobKey

# A claimed job that has not started by then is handed back. So nothing is hoarded, and nothing starts
# long after a pause or a cancel that the worker has not heard of.
_START_WITHIN_US = SECOND // 2
_PACED_START_WITHIN_US = SECOND // 10  # Under a rate limit, a late start would make a burst.
_CHEAP, _CHEAP_START_WITHIN_US = SLOT // 20, SECOND // 5  # A deep prefetch that waits this long was a mistake.
_FORGET_AFTER_US = 60 * SECOND
_LASTING_US = SECOND  # A stall that the coordinator has watched for this long is more than a busy machine's.
_REAP_SECONDS = 5


@dataclass(slots=True)
class Stall:
    blocks: Blocked
    since_us: int  # The last pulse.
    noticed_us: int
    lasting: bool = False
    logged: bool = False


@dataclass(slots=True)
class Overdue:
    """A job that the child has been told to stop."""

    asked_us: int
    verdict: Verdict | None = None  # The child's answer.
    lingering: bool = False  # Its handler has ended, but the process has subprocesses that may be the job's.


class ChildProcess:
    def __init__(self, launched: Launched, *, max_jobs: int | None, solo: bool, now: int) -> None:
        self._process, self.channel, self.slots = launched
        self.pid = self._process.pid
        self.solo = solo  # It runs one suspect at a time.
        self.ready = False
        self.spare = False  # It gets no jobs while the worker has enough other processes.
        self.retiring = False  # It gets no more jobs, and is stopped once it has none.
        self.stall: Stall | None = None
        self.loop_report: LoopBlocked | None = None  # The last one.
        self.kill_at_us: int | None = None  # It has a job that only killing can stop.
        self.jobs_left = max_jobs
        self.active_us = now
        self.used = False  # It has finished a job, so replacing it makes progress.
        self.parts: dict[LeaseKey, LeasePart] = {}
        self.overdue: dict[JobKey, Overdue] = {}
        self.outbox: list[Order] = []
        self.is_watched_for_room = False  # Whether the selector wakes when more can be sent to it.
        self._assignments: dict[AssignmentKey, int] = {}  # Those that it knows, and when each was last used.

    @property
    def is_blocked(self) -> bool:
        return self.stall is not None and self.stall.lasting

    def is_stalled_for(self, pool: str) -> bool:
        return self.stall is not None and (self.stall.blocks == Blocked.PROCESS or pool == Pool.ASYNC)

    def serves(self, pool: str) -> bool:
        """Whether it takes new jobs of that pool."""
        if not self.ready or self.retiring or self.solo or self.spare:
            return False
        return self.jobs_left != 0 and not self.is_stalled_for(pool)

    def accepts(self, jobs: int) -> int:
        """How many of so many `--max-jobs` lets it take."""
        return jobs if self.jobs_left is None else min(jobs, self.jobs_left)

    def feel_pulse(self, now: int) -> None:
        if self.ready and now - (pulse := self.slots.pulse_us) > STALL_US:
            blocks = Blocked.PROCESS
        elif self.ready and now - (pulse := self.slots.loop_pulse_us) > STALL_US:
            blocks = Blocked.LOOP
        else:
            self.stall = None
            return
        if self.stall is None or (self.stall.blocks, self.stall.since_us) != (blocks, pulse):
            self.stall = Stall(blocks, pulse, now)
        self.stall.lasting = now - self.stall.noticed_us >= _LASTING_US

    def reprice(self, now: int) -> None:
        """Jobs that are still here after their time to start are running, and each fills a slot."""
        for part in self.parts.values():
            if part.is_late(now):
                part.cost = SLOT

    def is_spent(self) -> bool:
        """It has had its `--max-jobs`. Until one has started, all may come back, as after a slow import."""
        return self.jobs_left == 0 and (self.used or bool(self.running()))

    def has_only_overdue(self) -> bool:
        """Whether killing it would cost no work. A job that has yet to start may be waiting for an overdue one."""
        preparing = self.preparing()
        return all(job in self.overdue or job in preparing for job in self.jobs())

    def load(self, pool: str) -> int:
        return sum(part.load for part in self.parts.values() if part.pool == pool)

    def jobs(self) -> Iterator[JobKey]:
        """Those that it was given and that have not been reported."""
        return (JobKey(key, index) for key, part in self.parts.items() for index in part.pending)

    def has(self, job: JobKey) -> bool:
        return job.lease in self.parts and job.index in self.parts[job.lease].pending

    def in_slots(self) -> list[JobKey]:
        return [job for job in self.slots.taken() if self.has(job)]

    def preparing(self) -> list[JobKey]:
        """The jobs that have a slot, but whose handlers have not been called."""
        return [job for job, started in self.slots.taken().items() if started is None and self.has(job)]

    def running(self) -> dict[JobKey, int]:
        """The jobs whose handlers have been called, and when."""
        return {job: started for job, started in self.slots.taken().items() if started is not None and self.has(job)}

    def without_slot(self, part: LeasePart) -> list[int]:
        """The indexes of the part's jobs that have certainly never had a slot."""
        assert part.given_us is not None
        step_id = part.key.step_id
        return [index for index in part.pending if not self.slots.may_have_taken(step_id, index, part.given_us)]

    def give(self, lease: LeasePart, branches: list[Branch], now: int, *, urgent: bool) -> None:
        assignment = lease.assignment.identity
        if assignment not in self._assignments:
            self.outbox.append(Learn(lease.assignment))
        self._assignments[assignment] = self.active_us = now
        self.parts[lease.key] = part = lease.with_only(branches)
        part.given_us, part.start_by_us = now, now + _start_within_us(part)
        self.outbox.append(Run(assignment, part.key.token, list(map(tuple, branches)), part.start_by_us, urgent))
        if self.jobs_left is not None:
            self.jobs_left -= len(branches)

    def note_outcomes(self, outcomes: list[Outcome]) -> None:
        self.used = self.used or any(outcome.started_us is not None for outcome in outcomes)
        if self.jobs_left is not None:
            self.jobs_left += sum(outcome.started_us is None for outcome in outcomes)

    def recall(self, part: LeasePart, *, revoke: bool) -> None:
        if not part.recalled or (revoke and not part.revoked):
            part.recalled, part.revoked = True, revoke
            self.outbox.append(Recall(part.key, revoke))

    def forget(self, ended: set[int], now: int) -> None:
        """Let the child drop the states of steps that have ended or that it has not seen for a while."""
        stale = [
            key for key, used in self._assignments.items() if key.step_id in ended or now - used > _FORGET_AFTER_US
        ]
        for key in stale:
            del self._assignments[key]
        if stale:
            self.outbox.append(Forget(stale))

    def send(self) -> None:
        if self.outbox:
            self.channel.send(*self.outbox)
            self.outbox = []

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def memory_mb(self) -> float:
        with suppress(psutil.Error):
            return float(psutil.Process(self.pid).memory_info().rss / 2**20)
        return 0

    def subprocesses(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self) -> str:
        """End it, if it still lives, and all that it started. Says how it ended."""
        if self.is_alive():
            kill_tree(self.pid)
        else:
            kill_group(self.pid)
        self.wait(_REAP_SECONDS)
        code = self._process.returncode or 0
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with status {code}"


def _start_within_us(part: LeasePart) -> int:
    if part.cost < _CHEAP and part.load > SLOT:
        return _CHEAP_START_WITHIN_US
    if interval := part.assignment.plan.options.interval_us:
        return min(max(_PACED_START_WITHIN_US, interval // 2), _START_WITHIN_US)
    return _START_WITHIN_US

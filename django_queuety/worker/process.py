"""The coordinator's handle on one child."""

import multiprocessing
import signal
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import psutil
from django.db import connections

from django_queuety.engine.messages import Branch, End, Failure, LeaseKey, Outcome
from django_queuety.units import SECOND
from django_queuety.worker import child
from django_queuety.worker.allotment import SLOT
from django_queuety.worker.channel import Channel, Message
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.janitor import kill_group, kill_tree
from django_queuety.worker.lease_part import LeasePart
from django_queuety.worker.slots import STALL_US, JobKey, Slots

# A claimed job that has not started by then is handed back. So nothing is hoarded, and nothing starts
# long after a pause or a cancel that the worker has not heard of.
_START_WITHIN_US = SECOND // 2
_PACED_START_WITHIN_US = SECOND // 10  # Under a rate limit, a late start would make a burst.
_LIGHT, _LIGHT_START_WITHIN_US = SLOT // 20, SECOND // 5  # A deep prefetch that waits this long was a mistake.
_FORGET_AFTER_US = 60 * SECOND


@dataclass(slots=True)
class Overdue:
    """A job that the child has been told to stop."""

    asked_us: int
    verdict: tuple[End, Failure] | None = None  # The child's answer.


class ChildProcess:
    def __init__(self, config: WorkerConfig, *, solo: bool, now: int) -> None:
        self.solo = solo  # It runs one suspect at a time.
        self.ready = False
        self.stalled = False  # A handler holds the GIL, so a job given to it could neither start nor come back.
        self.retiring = False  # It gets no more jobs, and is stopped once it has none.
        self.kill_at_us: int | None = None  # It has a job that only killing can stop.
        self.jobs_left = config.max_jobs
        self.active_us = now
        self.used = False  # It has finished a job, so replacing it makes progress.
        self.parts: dict[LeaseKey, LeasePart] = {}
        self.overdue: dict[JobKey, Overdue] = {}
        self.outbox: list[Message] = []
        self._assignments: dict[tuple[int, int], int] = {}  # Those that it knows, and when each was last used.

        self.slots = Slots(sum(config.slots.values()))
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.channel = Channel(ours)
        names = {wrapper.alias: wrapper.settings_dict["NAME"] for wrapper in connections.all()}
        # Spawned, never forked: a fork would share the parent's connections.
        self._process = multiprocessing.get_context("spawn").Process(
            target=child.main, args=(theirs, self.slots, config, names), name="queuety-child"
        )
        with theirs:
            self._process.start()
        self.pid: int = self._process.pid or 0

    def accepts(self, jobs: int) -> int:
        return jobs if self.jobs_left is None else min(jobs, self.jobs_left)

    def serves(self, pool: str) -> bool:
        return self.ready and not (self.retiring or self.solo or self.stalled) and self.jobs_left != 0

    def feel_pulse(self, now: int) -> None:
        self.stalled = self.ready and now - self.slots.pulse_us.value > STALL_US

    def reweigh(self, now: int) -> None:
        """Jobs that are still here after their time to start are running, and each fills a slot."""
        for part in self.parts.values():
            if part.is_late(now):
                part.cost = SLOT

    def is_spent(self) -> bool:
        """It has had its `--max-jobs`. Until one has started, all may come back, as after a slow import."""
        return self.jobs_left == 0 and (self.used or any(self.slots.taken().values()))

    def has_only_overdue(self) -> bool:
        """Whether killing it would cost no work. A job that has yet to start may be waiting for an overdue one."""
        taken = self.slots.taken()
        return all(job in self.overdue or taken.get(job) == 0 for job in self.jobs())

    def load(self, pool: str) -> int:
        return sum(part.load for part in self.parts.values() if part.pool == pool)

    def jobs(self) -> Iterator[JobKey]:
        return ((key, index) for key, part in self.parts.items() for index in part.pending)

    def give(self, part: LeasePart, branches: list[Branch], now: int, *, urgent: bool) -> None:
        assignment = part.assignment
        if assignment.identity not in self._assignments:
            self.outbox.append(("assignment", assignment))
        self._assignments[assignment.identity] = self.active_us = now
        interval = assignment.plan.options.interval_us
        within = min(max(_PACED_START_WITHIN_US, interval // 2), _START_WITHIN_US) if interval else _START_WITHIN_US
        if part.cost * len(branches) > SLOT and part.cost < _LIGHT:
            within = _LIGHT_START_WITHIN_US
        self.outbox.append(
            ("run", assignment.identity, part.key.token, list(map(tuple, branches)), now + within, urgent)
        )
        self.parts[part.key] = given = part.with_only(branches)
        given.start_by_us = now + within
        if self.jobs_left is not None:
            self.jobs_left -= len(branches)

    def note_outcomes(self, outcomes: list[Outcome]) -> None:
        self.used = self.used or any(outcome[3] for outcome in outcomes)
        if self.jobs_left is not None:
            self.jobs_left += sum(not outcome[3] for outcome in outcomes)

    def recall(self, part: LeasePart, *, revoke: bool) -> None:
        if (part.recalled, part.revoked) < (True, revoke):
            part.recalled, part.revoked = True, revoke
            self.outbox.append(("recall", part.key, revoke))

    def forget(self, ended: set[int], now: int) -> None:
        """Let the child drop the states of steps that have ended or that it has not seen for a while."""
        stale = [key for key, used in self._assignments.items() if key[0] in ended or now - used > _FORGET_AFTER_US]
        for key in stale:
            del self._assignments[key]
        if stale:
            self.outbox.append(("forget", stale))

    def send(self) -> None:
        if self.outbox:
            self.channel.send(*self.outbox)
            self.outbox = []

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def memory_mb(self) -> float:
        with suppress(psutil.Error):
            return float(psutil.Process(self.pid).memory_info().rss / 2**20)
        return 0

    def has_subprocesses(self) -> bool:
        with suppress(psutil.Error):
            return bool(psutil.Process(self.pid).children())
        return False

    def stop(self, patience: float = 0) -> str:
        """End it and all it started, after `patience` seconds in which it may exit by itself. Says how it ended."""
        if patience:
            with suppress(OSError):
                self.channel.socket.shutdown(socket.SHUT_WR)
            self._process.join(patience)
        if self._process.is_alive():
            kill_tree(self.pid)
        else:
            kill_group(self.pid)
        self._process.join(5)
        code = self._process.exitcode or 0
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with status {code}"

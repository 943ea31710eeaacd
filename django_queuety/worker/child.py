"""A process that runs handlers. Its main thread only listens to the coordinator."""

import gc
import os
import selectors
import signal
import socket
import sys
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import django
from django.conf import settings

from django_queuety.engine.messages import Assignment, End, LeaseKey, Outcome
from django_queuety.runner import Lease, RunningJob, Work, delivery
from django_queuety.runner.failures import timed_out
from django_queuety.units import monotonic_us
from django_queuety.vocabulary import Pool
from django_queuety.worker import connections, log
from django_queuety.worker.async_pool import AsyncPool
from django_queuety.worker.channel import Channel, Message, Packed
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.janitor import STOP_SIGNALS, kill_tree
from django_queuety.worker.slots import STALL_US, JobKey, Slots
from django_queuety.worker.thread_pool import ThreadPool

_BATCH_SECONDS = 0.004  # How long results gather while more jobs wait in line.
_PULSE_SECONDS = 0.2


def main(connection: socket.socket, slots: Slots, config: WorkerConfig, database_names: dict[str, Any]) -> NoReturn:
    # Only the coordinator decides when a child stops. Not SIG_IGN, which subprocesses would inherit.
    _on_stop_signals(lambda *_: None)
    if sys.platform != "win32":
        os.setsid()
        os.register_at_fork(after_in_child=lambda: _on_stop_signals(signal.SIG_DFL))
    status = 0
    try:
        for alias, name in database_names.items():
            settings.DATABASES[alias]["NAME"] = name  # A test runner changes them after the settings are read.
        django.setup()
        connections.tune(config.id)
        log.configure(config.verbosity)
        gc.freeze()  # What start-up made stays, so the collector need not walk it again and again.
        Child(Channel(connection), slots, config).serve()
    except BaseException:
        traceback.print_exc()
        status = 1
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    if not status:
        kill_tree(os.getpid())
    os._exit(status)


def _on_stop_signals(action: Callable[..., None] | signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, action)


class Child:
    def __init__(self, channel: Channel, slots: Slots, config: WorkerConfig) -> None:
        self._channel = channel
        self._slots = slots
        self._sending = threading.Lock()
        self._results: deque[tuple[LeaseKey, Outcome]] = deque()
        self._works: dict[tuple[int, int], Work] = {}
        self._leases: WeakValueDictionary[LeaseKey, Lease] = WeakValueDictionary()
        self._pulse_us = monotonic_us()
        self._stalled_us = 0  # When the process last came out of a freeze.

        unused = iter(slots.split())
        shares = {pool: [next(unused) for _ in range(count)] for pool, count in config.slots.items()}
        events = AsyncPool(shares.pop(Pool.ASYNC), config.lanes, self)
        self._pools: dict[str, AsyncPool | ThreadPool] = {Pool.ASYNC: events}
        self._pools |= {pool: ThreadPool(pool, share, self) for pool, share in shares.items()}
        delivery.set_threads(config.slots[Pool.SIGNAL])
        self._loop = events.loop
        self._loop.call_soon_threadsafe(self._pulse)

    def serve(self) -> None:
        """Returns when the coordinator has closed the channel, or died."""
        selector = selectors.DefaultSelector()
        selector.register(self._channel.socket, selectors.EVENT_READ)
        self._slots.pulse_us.value = monotonic_us()
        self._send(("ready",))
        while True:
            self._slots.pulse_us.value = monotonic_us()
            # Lines first: a thread adds its result before it takes the next job, so one of the two is seen.
            busy = any(pool.line for pool in self._pools.values()) or self._results
            if selector.select(_BATCH_SECONDS if busy else _PULSE_SECONDS):
                messages = self._channel.receive()
                if messages is None:
                    return
                for verb, *arguments in messages:
                    getattr(self, f"_on_{verb}")(*arguments)
            if busy:
                for pool in self._pools.values():
                    for job in pool.line.take_stale():
                        self.add(job, Outcome(job.index, End.RETURNED))
                self.flush()

    def add(self, job: RunningJob, outcome: Outcome) -> None:
        if outcome.end == End.FAILED and job.has_timed_out(outcome.finished_us or 0):
            outcome = outcome._replace(end=self._blame(job))
        self._results.append((job.lease.key, outcome))

    def flush(self) -> None:
        if self._results:
            with self._sending:
                reports: dict[LeaseKey, list[Packed]] = defaultdict(list)
                for _ in range(len(self._results)):
                    key, outcome = self._results.popleft()
                    reports[key].append(tuple(outcome))
                if reports:
                    self._channel.send(("results", reports))

    def _send(self, message: Message) -> None:
        with self._sending:
            self._channel.send(message)

    def _pulse(self) -> None:
        now = monotonic_us()
        if now - self._pulse_us > STALL_US:
            self._stalled_us = now
        self._pulse_us = now
        self._loop.call_later(_PULSE_SECONDS, self._pulse)

    def _blame(self, job: RunningJob) -> End:
        """A job that timed out in a process that froze meanwhile may be innocent."""
        stalled = self._stalled_us > job.started_us or monotonic_us() - self._pulse_us > STALL_US
        return End.FROZEN if stalled else End.FAILED

    def _on_assignment(self, assignment: Assignment) -> None:
        self._works[assignment.identity] = Work(assignment)

    def _on_forget(self, identities: list[tuple[int, int]]) -> None:
        for identity in identities:
            del self._works[identity]

    def _on_run(
        self, identity: tuple[int, int], token: int, branches: list[Packed], start_by: int, urgent: bool
    ) -> None:
        lease = Lease(self._works[identity], token, start_by)
        self._leases[lease.key] = lease
        jobs = [RunningJob(lease, *branch) for branch in branches]
        self._pools[lease.work.assignment.plan.pool].submit(jobs, urgent=urgent)

    def _on_recall(self, key: LeaseKey, revoke: bool) -> None:
        if lease := self._leases.get(key):
            lease.recall(revoke=revoke)
            if revoke:
                self._pools[lease.work.assignment.plan.pool].revoke(lease)

    def _on_retire(self) -> None:
        for pool in self._pools.values():
            pool.retire()

    def _on_interrupt(self, key: JobKey, pool: str) -> None:
        def reply(job: RunningJob | None, stack: list[traceback.FrameSummary]) -> None:
            self._send(("interrupted", key, job and (self._blame(job), timed_out(job.plan, stack))))

        self._pools[pool].interrupt(key, reply)

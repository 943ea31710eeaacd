"""A process that runs handlers. Its main thread only listens to the coordinator, and watches the event loop."""

import os
import selectors
import sys
import threading
from collections import defaultdict, deque
from traceback import FrameSummary
from typing import TextIO
from weakref import WeakValueDictionary

from django_queuety.engine.messages import AssignmentKey, End, LeaseKey, Outcome
from django_queuety.runner import HeldLease, RunningJob, Work, delivery
from django_queuety.runner.failures import timed_out
from django_queuety.units import monotonic_us
from django_queuety.vocabulary import Pool
from django_queuety.worker.async_pool import AsyncPool
from django_queuety.worker.channel import Channel
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.loop_watch import PULSE_SECONDS, LoopWatch
from django_queuety.worker.protocol import (
    Answer,
    Exit,
    Forget,
    Interrupt,
    Interrupted,
    Learn,
    LoopBlocked,
    Packed,
    Ready,
    Recall,
    Results,
    Retire,
    Run,
    Spoiled,
    Verdict,
)
from django_queuety.worker.slots import JobKey, Slots
from django_queuety.worker.thread_pool import ThreadPool

_BATCH_SECONDS = 0.004  # How long results gather while more jobs wait in line.


class Child:
    def __init__(self, channel: Channel, slots: Slots, config: WorkerConfig) -> None:
        self._channel = channel
        self._slots = slots
        self._sending = threading.Lock()
        self._send_error: Exception | None = None
        self._results: deque[tuple[LeaseKey, Outcome]] = deque()
        self._works: dict[AssignmentKey, Work] = {}
        self._leases: WeakValueDictionary[LeaseKey, HeldLease] = WeakValueDictionary()
        self._streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream and _is_open(stream)]

        unused = iter(slots.all)
        shares = {pool: [next(unused) for _ in range(count)] for pool, count in config.slots.items()}
        events = AsyncPool(shares.pop(Pool.ASYNC), config.sync_threads, self)
        self._pools: dict[str, AsyncPool | ThreadPool] = {Pool.ASYNC: events}
        self._pools |= {pool: ThreadPool(pool, share, self) for pool, share in shares.items()}
        delivery.set_threads(config.slots[Pool.SIGNAL])
        self._loop_watch = LoopWatch(events, slots)

    def serve(self) -> bool:
        """True once the coordinator has dismissed this child, and False if the coordinator is gone."""
        selector = selectors.DefaultSelector()
        selector.register(self._channel.socket, selectors.EVENT_READ)
        self._slots.pulse_us = monotonic_us()
        self._send(Ready())
        while self._send_error is None:
            self._slots.pulse_us = now = monotonic_us()
            if self._loop_watch.has_found_blocker(now):
                self._report_blocked_loop()
            # Lines first: a thread adds its result before it takes the next job, so one of the two is seen.
            busy = any(pool.line for pool in self._pools.values()) or self._results
            if selector.select(_BATCH_SECONDS if busy else PULSE_SECONDS):
                if not self._channel.read():
                    return False
                while orders := self._channel.take():
                    for order in orders:
                        if isinstance(order, Exit):
                            return True
                        self._obey(order)
            if busy:
                for pool in self._pools.values():
                    for job in pool.line.take_stale():
                        self.add(job, Outcome(job.index, End.RETURNED))
                self.flush()
        raise self._send_error

    def add(self, job: RunningJob, outcome: Outcome) -> None:
        if outcome.end == End.FAILED and outcome.finished_us is not None and job.has_timed_out(outcome.finished_us):
            outcome = outcome._replace(end=self._blame(job))
        self._results.append((job.lease.key, outcome))

    def flush(self) -> None:
        if self._results:
            with self._sending:
                outcomes: dict[LeaseKey, list[Packed]] = defaultdict(list)
                for _ in range(len(self._results)):
                    key, outcome = self._results.popleft()
                    outcomes[key].append(tuple(outcome))
                if outcomes:
                    self._send_results(Results(outcomes))

    def _send_results(self, results: Results) -> None:
        try:
            if all(map(_is_open, self._streams)):
                self._channel.send(results)
            else:
                self._channel.send(Spoiled("a handler closed its standard output or error"), results)
        except Exception as error:
            # These jobs would be awaited for ever. If the process ends, the coordinator accounts for them.
            self._send_error = error

    def _send(self, answer: Answer) -> None:
        with self._sending:
            self._channel.send(answer)

    def _obey(self, order: object) -> None:
        match order:
            case Run():
                lease = HeldLease(self._works[order.assignment], order.token, order.start_by_us)
                self._leases[lease.key] = lease
                jobs = [RunningJob(lease, *branch) for branch in order.branches]
                self._pool_of(lease).submit(jobs, urgent=order.urgent)
            case Learn():
                self._works[order.assignment.identity] = Work(order.assignment)
            case Forget():
                for key in order.assignments:
                    del self._works[key]
            case Recall():
                self._recall(order)
            case Interrupt():
                self._interrupt(order)
            case Retire():
                for pool in self._pools.values():
                    pool.retire()

    def _pool_of(self, lease: HeldLease) -> AsyncPool | ThreadPool:
        return self._pools[lease.work.assignment.plan.pool]

    def _recall(self, order: Recall) -> None:
        if lease := self._leases.get(order.lease):
            lease.recall(revoke=order.revoke)
            if order.revoke:
                self._pool_of(lease).revoke(lease)

    def _interrupt(self, order: Interrupt) -> None:
        def reply(job: RunningJob | None, stack: list[FrameSummary]) -> None:
            verdict = Verdict(self._blame(job), timed_out(job.plan, stack)) if job else None
            self._send(Interrupted(order.job, verdict))

        self._pools[order.pool].interrupt(order.job, reply)

    def _blame(self, job: RunningJob) -> End:
        """A job that timed out in a process that froze meanwhile may be innocent."""
        was_frozen = job.started_us is not None and self._loop_watch.has_stalled_since(job.started_us)
        return End.FROZEN if was_frozen else End.FAILED

    def _report_blocked_loop(self) -> None:
        """Also give up the async jobs that have not started, so that the coordinator can send them elsewhere."""
        leases = [lease for lease in self._leases.values() if self._pool_of(lease) is self._pools[Pool.ASYNC]]
        for lease in leases:
            lease.recall(revoke=False)
        job = self._loop_watch.suspect
        key = JobKey(job.lease.key, job.index) if job else None
        recalled = [lease.key for lease in leases]
        self._send(LoopBlocked(key, self._loop_watch.place(), self._slots.loop_pulse_us, recalled))


def _is_open(stream: TextIO) -> bool:
    try:
        os.fstat(stream.fileno())
    except (OSError, ValueError):
        return False
    return True

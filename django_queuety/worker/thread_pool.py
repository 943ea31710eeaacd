"""The threads on which a child runs `def` handlers and signal receivers."""

import sys
import threading
import traceback
from contextvars import Context
from queue import SimpleQueue

from django.db import connections

from django_queuety.runner import Lease, RunningJob, run
from django_queuety.units import monotonic_us
from django_queuety.worker.connections import ThreadConnections
from django_queuety.worker.line import Line, Outbox, Reply
from django_queuety.worker.slots import JobKey, Slot


class ThreadPool:
    def __init__(self, name: str, slots: list[Slot], outbox: Outbox) -> None:
        self.line = Line()
        self._outbox = outbox
        self._wakes: SimpleQueue[bool] = SimpleQueue()
        self._current: list[RunningJob | None] = [None] * len(slots)
        self._threads = [
            threading.Thread(target=self._serve, args=(number, slot), name=f"queuety-{name}-{number}", daemon=True)
            for number, slot in enumerate(slots)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, jobs: list[RunningJob], *, urgent: bool) -> None:
        self.line.extend(jobs, urgent=urgent)
        for _ in range(min(len(jobs), len(self._threads) - self._wakes.qsize())):
            self._wakes.put(True)

    def retire(self) -> None:
        """Let each thread end, with its connections, once it has no job."""
        for _ in self._threads:
            self._wakes.put(False)

    def revoke(self, lease: Lease) -> None:
        """A thread cannot be stopped. Its handler sees `current_job.cancelled`."""

    def interrupt(self, key: JobKey, reply: Reply) -> None:
        """Mark a job as overdue, and reply with where it is stuck."""
        for job, thread in zip(list(self._current), self._threads, strict=True):
            if job and (job.lease.key, job.index) == key:
                job.overdue = True
                return reply(job, traceback.extract_stack(sys._current_frames().get(thread.ident or 0)))
        return reply(None, [])

    def _serve(self, number: int, slot: Slot) -> None:
        own, take, add, current = ThreadConnections(), self.line.take, self._outbox.add, self._current
        start = slot.start
        while self._wakes.get():
            while job := take():
                current[number], job.on_start = job, start
                slot.take(job.lease.key, job.index)
                own.before_job(monotonic_us())
                outcome = Context().run(run, job)
                own.after_job(job.started_us)
                slot.free()
                current[number] = None
                add(job, outcome)
            self._outbox.flush()
        connections.close_all()

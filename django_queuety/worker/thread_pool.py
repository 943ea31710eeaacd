"""The threads on which a child runs `def` handlers and signal receivers."""

import sys
import threading
import traceback
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue

from django_queuety import start_context
from django_queuety.runner import HeldLease, RunningJob, connections, loops, run
from django_queuety.worker.kept import close_kept
from django_queuety.worker.line import Line, Outbox, Reply
from django_queuety.worker.loans import new_job_connections
from django_queuety.worker.slots import JobKey, Slot


class ThreadPool:
    def __init__(self, name: str, slots: list[Slot], outbox: Outbox) -> None:
        self.line = Line()
        self._outbox = outbox
        self._wakes: SimpleQueue[bool] = SimpleQueue()
        self._current: list[RunningJob | None] = [None] * len(slots)
        self._name = name
        self._threads = [self._new_thread(number, slot) for number, slot in enumerate(slots)]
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

    def revoke(self, lease: HeldLease) -> None:
        """A thread cannot be stopped. Its handler sees `current_job.cancelled`."""

    def interrupt(self, key: JobKey, reply: Reply) -> None:
        """Mark a job as overdue, and reply with where it is stuck."""
        for job, thread in zip(list(self._current), self._threads, strict=True):
            if job and (job.lease.key, job.index) == key:
                job.overdue = True
                return reply(job, traceback.extract_stack(sys._current_frames().get(thread.ident or 0)))
        return reply(None, [])

    def _new_thread(self, number: int, slot: Slot) -> threading.Thread:
        name = f"queuety-{self._name}-{number}"
        return threading.Thread(target=self._serve, args=(number, slot), name=name, daemon=True)

    def _serve(self, number: int, slot: Slot) -> None:
        connections.enter(new_job_connections())
        start, is_sound = None, True
        while is_sound and self._wakes.get():
            start = start or start_context.for_this_thread()  # By the first job, the process has finished starting.
            is_sound = self._run_jobs(number, slot, start.new)
        close_kept()
        if not is_sound:
            self._threads[number] = successor = self._new_thread(number, slot)
            successor.start()
            self._wakes.put(True)

    def _run_jobs(self, number: int, slot: Slot, new_context: Callable[[], Context]) -> bool:
        """Run jobs until none is in line. False if one has left the thread unfit for others."""
        take, add, current, start = self.line.take, self._outbox.add, self._current, slot.start
        is_sound = True
        while is_sound and (job := take()):
            current[number], job.on_start = job, start
            slot.take(job.lease.key, job.index)
            outcome = new_context().run(run, job)
            is_sound = loops.clear()
            slot.free()
            current[number] = None
            add(job, outcome)
        self._outbox.flush()
        return is_sound

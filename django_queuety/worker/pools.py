"""Where a child's jobs wait and run: threads for `def` handlers, one event loop for `async` ones."""

import asyncio
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import Any, Protocol

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections

from django_queuety import context
from django_queuety.engine.messages import Outcome
from django_queuety.runner import Lease, RunningJob, arun, run
from django_queuety.units import monotonic_us
from django_queuety.worker.connections import ThreadConnections
from django_queuety.worker.slots import JobKey, Slot


class Outbox(Protocol):
    def add(self, job: RunningJob, outcome: Outcome) -> None: ...
    def flush(self) -> None: ...


class Line:
    """Jobs that wait for a slot. A newcomer goes ahead of what a wide step has prefetched."""

    def __init__(self) -> None:
        self._urgent: deque[RunningJob] = deque()
        self._bulk: deque[RunningJob] = deque()

    def __bool__(self) -> bool:
        return bool(self._urgent or self._bulk)

    def extend(self, jobs: list[RunningJob], *, urgent: bool) -> None:
        (self._urgent if urgent else self._bulk).extend(jobs)

    def take(self) -> RunningJob | None:
        while self._urgent or self._bulk:
            try:
                return (self._urgent or self._bulk).popleft()
            except IndexError:  # Another thread was quicker.
                pass
        return None

    def take_stale(self) -> Iterator[RunningJob]:
        now = monotonic_us()
        for jobs in (self._urgent, self._bulk):
            with suppress(IndexError):
                while jobs[0].lease.start_by_us < now:
                    yield jobs.popleft()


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

    def interrupt(self, key: JobKey, reply: Callable[[RunningJob | None, str], None]) -> None:
        """Mark a job as overdue, and reply with where it is stuck."""
        for job, thread in zip(list(self._current), self._threads, strict=True):
            if job and (job.lease.key, job.index) == key:
                job.overdue = True
                return reply(job, "".join(traceback.format_stack(sys._current_frames().get(thread.ident or 0))))
        return reply(None, "")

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


class _Lane:
    """One thread, and so one connection, for the `sync_to_async` calls of many async jobs."""

    def __init__(self, scope: Context, own: ThreadConnections) -> None:
        self.scope = scope
        self.connections = own
        self.jobs = 0


class _Executor(ThreadPoolExecutor):
    """The loop's default executor. It knows which job each call is for, because cancelling a job stops no call."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="queuety-executor")
        self.calls: dict[Future[Any], object] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(fn, *args, **kwargs)
        self.calls[future] = context.running.get(None)
        future.add_done_callback(self.calls.pop)
        return future


class AsyncPool:
    def __init__(self, slots: list[Slot], lanes: int, outbox: Outbox) -> None:
        self.line = Line()
        self.loop = asyncio.new_event_loop()
        self._outbox = outbox
        self._free = slots
        self._tasks: dict[RunningJob, asyncio.Task[None]] = {}
        self._forever: asyncio.Future[None] = self.loop.create_future()
        self._executor = _Executor()
        self._refilling = False
        self.loop.set_default_executor(self._executor)
        threading.Thread(target=self._run_loop, name="queuety-loop", daemon=True).start()
        opened: SimpleQueue[_Lane] = SimpleQueue()
        for _ in range(lanes):
            asyncio.run_coroutine_threadsafe(self._keep_lane(opened), self.loop)
        self._lanes = [opened.get() for _ in range(lanes)]

    def submit(self, jobs: list[RunningJob], *, urgent: bool) -> None:
        self.line.extend(jobs, urgent=urgent)
        self.loop.call_soon_threadsafe(self._refill)

    def retire(self) -> None:
        """Its few connections go with the process."""

    def revoke(self, lease: Lease) -> None:
        def cancel() -> None:
            for job, task in self._tasks.items():
                if job.lease is lease and job.started_us:  # The others will find that they may not start.
                    task.cancel()

        self.loop.call_soon_threadsafe(cancel)

    def interrupt(self, key: JobKey, reply: Callable[[RunningJob | None, str], None]) -> None:
        """Cancel an overdue job. The reply comes from the loop, so none comes while something blocks it."""

        def cancel() -> None:
            for job, task in self._tasks.items():
                if (job.lease.key, job.index) == key:
                    job.overdue = True
                    task.cancel()
                    return reply(job, "")
            return reply(None, "")

        self.loop.call_soon_threadsafe(cancel)

    def _run_loop(self) -> None:
        asyncio.set_event_loop(self.loop)
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # Raised in a task that a handler made.
                self.loop.run_forever()

    async def _keep_lane(self, opened: SimpleQueue[_Lane]) -> None:
        async with ThreadSensitiveContext():
            opened.put(_Lane(copy_context(), await sync_to_async(ThreadConnections)()))
            await self._forever

    def _refill(self) -> None:
        self._refilling = False
        while self._free and (job := self.line.take()):
            lane = min(self._lanes, key=lambda lane: lane.jobs)
            lane.jobs += 1
            self._tasks[job] = self.loop.create_task(self._run(job, self._free.pop(), lane), context=lane.scope.copy())
        if not self.line:
            self._outbox.flush()

    async def _run(self, job: RunningJob, slot: Slot, lane: _Lane) -> None:
        job.on_start = slot.start
        slot.take(job.lease.key, job.index)
        lane.connections.before_job(monotonic_us())
        outcome = await arun(job)
        del self._tasks[job]
        if job.overdue:
            await self._until_stopped(job)
        slot.free()
        self._free.append(slot)
        lane.jobs -= 1
        self._outbox.add(job, outcome)
        if not self._refilling:
            self._refilling = True
            self.loop.call_soon(self._refill)

    async def _until_stopped(self, job: RunningJob) -> None:
        """Wait for the threads that still work for a cancelled job. If they never end, its process is killed."""
        calls = [asyncio.wrap_future(call) for call, owner in self._executor.calls.copy().items() if owner is job]
        await asyncio.gather(sync_to_async(monotonic_us)(), *calls, return_exceptions=True)

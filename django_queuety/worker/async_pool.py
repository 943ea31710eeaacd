"""The event loop on which a child runs `async` handlers, and the threads that work for them."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections

from django_queuety import context
from django_queuety.runner import Lease, RunningJob, arun
from django_queuety.units import monotonic_us
from django_queuety.worker.connections import ThreadConnections
from django_queuety.worker.line import Line, Outbox, Reply
from django_queuety.worker.slots import JobKey, Slot


class _Lane:
    """One thread, and so one connection, for the `sync_to_async` calls of many async jobs."""

    def __init__(self, scope: Context, own: ThreadConnections) -> None:
        self.scope = scope
        self.connections = own
        self.jobs = 0


def _call_and_disconnect(call: Callable[[], Any]) -> Any:
    """These threads are not counted in the worker's ceiling, and nothing checks their connections."""
    try:
        return call()
    finally:
        connections.close_all()


class _Executor(ThreadPoolExecutor):
    """The loop's default executor. It knows which job each call is for, because cancelling a job stops no call."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="queuety-executor")
        self.calls: dict[Future[Any], object] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(_call_and_disconnect, partial(fn, *args, **kwargs))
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
        self._thread = threading.Thread(target=self._run_loop, name="queuety-loop", daemon=True)
        self._thread.start()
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

    def interrupt(self, key: JobKey, reply: Reply) -> None:
        """Cancel an overdue job. The reply comes from the loop, so none comes while something blocks it."""

        def cancel() -> None:
            for job, task in self._tasks.items():
                if (job.lease.key, job.index) == key:
                    job.overdue = True
                    task.cancel()
                    return reply(job, [])
            return reply(None, [])

        self.loop.call_soon_threadsafe(cancel)

    def running_now(self) -> RunningJob | None:
        """The job whose code is on the loop now, also in a task or callback that it made. Any thread may ask."""
        innermost = sys._current_frames().get(self._thread.ident or 0)
        for frame, _ in traceback.walk_stack(innermost) if innermost else ():
            # The loop runs everything through a handle, whose context names the job. Python 3.11 has no getter for it.
            if frame.f_code is asyncio.Handle._run.__code__:
                job = frame.f_locals["self"]._context.get(context.running)
                return job if isinstance(job, RunningJob) else None
        return None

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

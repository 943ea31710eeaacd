"""The event loop on which a child runs `async` handlers, and the threads that work for them."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from django_queuety import context, start_context
from django_queuety.runner import HeldLease, RunningJob, arun, connections, forks, loops
from django_queuety.worker.kept import close_kept
from django_queuety.worker.line import Line, Outbox, Reply
from django_queuety.worker.loans import new_job_connections
from django_queuety.worker.slots import JobKey, Slot
from django_queuety.worker.sync_threads import SyncThreads


def _call_and_disconnect(job: object, call: Callable[[], Any]) -> Any:
    """These threads are not counted in the worker's ceiling, so they keep no connection."""
    own = new_job_connections()
    with connections.entered(own):
        try:
            return forks.call(call)
        finally:
            loops.disown()
            loops.clear()
            if isinstance(job, RunningJob):
                job.left_open = job.left_open or own.unfinished()
            own.end()
            close_kept()


class _Executor(ThreadPoolExecutor):
    """The loop's default executor. It knows which job each call is for, because cancelling a job stops no call."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="queuety-executor")
        self.calls: dict[Future[Any], object] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        job = context.running.get(None)
        future = super().submit(_call_and_disconnect, job, partial(fn, *args, **kwargs))
        self.calls[future] = job
        future.add_done_callback(self.calls.pop)
        return future


class AsyncPool:
    def __init__(self, slots: list[Slot], sync_threads: int, outbox: Outbox) -> None:
        self.line = Line()
        self.loop = asyncio.new_event_loop()
        self._outbox = outbox
        self._free = slots
        self._tasks: dict[RunningJob, asyncio.Task[None]] = {}
        self._sync_threads = SyncThreads(sync_threads)
        start_context.send_sync_calls_to(self._sync_threads)
        self._executor = _Executor()
        self._refilling = False
        self.loop.set_default_executor(self._executor)
        self._thread = threading.Thread(target=self._run_loop, name="queuety-loop", daemon=True)
        self._thread.start()

    def submit(self, jobs: list[RunningJob], *, urgent: bool) -> None:
        self.line.extend(jobs, urgent=urgent)
        self.loop.call_soon_threadsafe(self._refill)

    def retire(self) -> None:
        """Its few connections go with the process."""

    def revoke(self, lease: HeldLease) -> None:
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
        self._start_context = start_context.for_this_thread()
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # Raised in a task that a handler made.
                self.loop.run_forever()

    def _refill(self) -> None:
        self._refilling = False
        while self._free and (job := self.line.take()):
            self._tasks[job] = self.loop.create_task(
                self._run(job, self._free.pop()), context=self._start_context.new()
            )
        if not self.line:
            self._outbox.flush()

    async def _run(self, job: RunningJob, slot: Slot) -> None:
        job.on_start = slot.start
        slot.take(job.lease.key, job.index)
        outcome = await arun(job)
        del self._tasks[job]
        if job.overdue:
            await self._until_stopped(job)
        slot.free()
        self._free.append(slot)
        self._outbox.add(job, outcome)
        if not self._refilling:
            self._refilling = True
            self.loop.call_soon(self._refill)

    async def _until_stopped(self, job: RunningJob) -> None:
        """Wait for the threads that still work for a cancelled job. If they never end, its process is killed."""
        calls = [call for call, owner in self._executor.calls.copy().items() if owner is job]
        calls += self._sync_threads.unfinished_calls(job)
        await asyncio.gather(*map(asyncio.wrap_future, calls), return_exceptions=True)

"""Under `drain()`, async jobs make their `sync_to_async` calls in the test's thread, one call at a time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import context
from django_queuety.runner import RunningJob, connections, loops
from django_queuety.runner.connections import JobConnections, Loan

T = TypeVar("T")


class _Guest:
    """A job, as the test's thread sees it."""

    def __init__(self, thread: "CallingThread", job: RunningJob, own: JobConnections) -> None:
        self.job = job
        self.connections = own
        self._thread = thread

    def end(self) -> Future[None]:
        return self._thread.call_for(self, lambda: None)


class CallingThread(Executor):
    """Make it on the loop that `async_to_sync` runs for `drain()`. `loop` is the one on which jobs run."""

    def __init__(self, lend: Callable[[BaseDatabaseWrapper], Loan], loop: asyncio.AbstractEventLoop) -> None:
        self._lend = lend
        self._context = copy_context()  # In it, and on asgiref's loop, `sync_to_async` leads to the test's thread.
        self._asgirefs_loop = asyncio.get_running_loop()
        self._loop = loop
        self._turn = asyncio.Condition()
        self._keeper: _Guest | None = None  # There is one connection, so a job's open transaction makes the rest wait.
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        job = context.running.get()
        assert isinstance(job, RunningJob)
        if not isinstance(job.sync_calls, _Guest):
            job.sync_calls = _Guest(self, job, JobConnections(self._lend))
        return self.call_for(job.sync_calls, partial(fn, *args, **kwargs))

    def call_for(self, guest: _Guest, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        async def call() -> None:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(await self.call(partial(self._call_as, guest, function), guest))
            except BaseException as error:
                future.set_exception(error)

        def start() -> None:
            self._tasks.add(task := asyncio.create_task(call()))
            task.add_done_callback(self._tasks.discard)

        self._loop.call_soon_threadsafe(start, context=self._context.copy())
        return future

    async def call(self, function: Callable[[], T], guest: _Guest | None = None) -> T:
        """Call `function` in the test's thread, once no other job has a transaction open there."""
        async with self._turn:
            await self._turn.wait_for(lambda: self._keeper in (None, guest))
            try:
                call = asyncio.run_coroutine_threadsafe(sync_to_async(_settle)(function), self._asgirefs_loop)
                return (await asyncio.wrap_future(call)).result()
            finally:
                self._turn.notify_all()

    def _call_as(self, guest: _Guest, function: Callable[[], T]) -> T:
        job, own = guest.job, guest.connections
        with connections.entered(own):
            own.resume()
            try:
                return function()
            finally:
                loops.disown()
                if job.has_ended:
                    job.left_open = job.left_open or own.unfinished()
                    own.end()
                self._keeper = None if own.pause() else guest


def _settle(function: Callable[[], T]) -> Future[T]:
    """Its result or its exception, as a value. Raised on asgiref's loop, a `SystemExit` would stop that loop."""
    settled: Future[T] = Future()
    try:
        settled.set_result(function())
    except BaseException as error:
        settled.set_exception(error)
    return settled

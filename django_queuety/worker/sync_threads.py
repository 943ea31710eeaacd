"""The few threads on which all of a child's `sync_to_async` calls run, and with them the async ORM.

A job's calls stay on one thread, and borrow that thread's connections for one call at a time. A job that ends a call
holding something, such as a transaction or a lock, keeps the thread until it lets go. The thread's other jobs move.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from django_queuety import context
from django_queuety.runner import RunningJob, connections, forks, loops
from django_queuety.worker.kept import close_kept
from django_queuety.worker.loans import new_job_connections

logger = logging.getLogger("django_queuety")

# When jobs have kept every thread for so long, one is added. They may be waiting for the very jobs that they hold up.
_PATIENCE_SECONDS = 2.0


@dataclass(eq=False)
class _Thread:
    is_extra: bool
    calls: "SimpleQueue[_Call]" = field(default_factory=SimpleQueue)
    guests: int = 0
    keeper: "_Guest | None" = None

    def is_open_to(self, guest: "_Guest") -> bool:
        return self.keeper is None or self.keeper is guest


class _Guest:
    """A job, as these threads see it."""

    def __init__(self, threads: "SyncThreads", job: RunningJob | None) -> None:
        self.job = job
        self.connections = new_job_connections()
        self.thread: _Thread | None = None
        self.unfinished: set[Future[Any]] = set()
        self.ended = job is None
        self._threads = threads

    def end(self) -> Future[None] | None:
        return self._threads.see_off(self)


@dataclass(slots=True)
class _Call:
    guest: _Guest
    function: Callable[[], Any]
    future: Future[Any]


class SyncThreads(Executor):
    def __init__(self, count: int) -> None:
        self._lock = threading.Lock()
        self._threads = [_Thread(is_extra=False) for _ in range(count)]
        self._waiting: list[_Call] = []  # Every thread is kept by another job.
        self._timer: threading.Timer | None = None
        self._warned = False
        for thread in self._threads:
            self._start(thread)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        job = context.running.get(None)
        with self._lock:
            if not isinstance(job, RunningJob):
                guest = _Guest(self, None)
            elif isinstance(job.sync_calls, _Guest):
                guest = job.sync_calls
            else:
                guest = job.sync_calls = _Guest(self, job)
                guest.ended = job.has_ended  # A task that the job made may outlive it.
            return self._queue(guest, partial(fn, *args, **kwargs))

    def unfinished_calls(self, job: RunningJob) -> list[Future[Any]]:
        with self._lock:
            return list(job.sync_calls.unfinished) if isinstance(job.sync_calls, _Guest) else []

    def see_off(self, guest: _Guest) -> Future[None] | None:
        """End a job's use of the threads. If it has kept one, this gives the call that cleans up there."""
        with self._lock:
            thread = guest.thread
            if thread and not guest.ended:
                thread.guests -= 1
            guest.ended = True
            if thread and thread.keeper is guest:
                return self._queue(guest, lambda: None)
            if not guest.unfinished:  # Otherwise its last call does this.
                guest.connections.end()
        return None

    def _queue(self, guest: _Guest, function: Callable[[], Any]) -> Future[Any]:
        call = _Call(guest, function, Future())
        guest.unfinished.add(call.future)
        self._route(call)
        return call.future

    def _route(self, call: _Call) -> None:
        """Call it with the lock held."""
        guest = call.guest
        thread = guest.thread
        if thread is None or not thread.is_open_to(guest) or thread not in self._threads:
            free = [thread for thread in self._threads if thread.keeper is None]
            if not free:
                self._waiting.append(call)
                self._time_the_wait()
                return
            thread = min(free, key=lambda thread: (thread.is_extra, thread.guests))
            if not guest.ended:
                thread.guests += 1
                if guest.thread:
                    guest.thread.guests -= 1
            guest.thread = thread
        thread.calls.put(call)

    def _route_waiting(self) -> None:
        """Call it with the lock held, when a thread has come free."""
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        for call in waiting:
            self._route(call)

    def _time_the_wait(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(_PATIENCE_SECONDS, self._add_thread)
            self._timer.daemon = True
            self._timer.start()

    def _add_thread(self) -> None:
        with self._lock:
            if threading.current_thread() is not self._timer:
                return
            jobs = {thread.keeper.job.plan.path for thread in self._threads if thread.keeper and thread.keeper.job}
            self._threads.append(thread := _Thread(is_extra=True))
            self._start(thread)
            self._route_waiting()
            warned, self._warned = self._warned, True
        if not warned:
            logger.warning(
                "Async jobs of %s hold every connection for async handlers while they await. "
                "The worker opens more for as long as that lasts, beyond its ceiling.",
                ", ".join(sorted(jobs)),
            )

    def _start(self, thread: _Thread) -> None:
        threading.Thread(target=self._serve, args=(thread,), name="queuety-sync", daemon=True).start()

    def _serve(self, thread: _Thread) -> None:
        while call := self._next_call(thread):
            self._make(call, thread)
            del call  # Its result may be large, and the next call may be long in coming.
            if thread.keeper is None and not loops.clear():
                self._start(thread)
                break
        close_kept()

    def _next_call(self, thread: _Thread) -> _Call | None:
        """None when an extra thread is no longer needed."""
        while True:
            try:
                call = thread.calls.get(timeout=_PATIENCE_SECONDS if thread.is_extra else None)
            except Empty:
                with self._lock:
                    if thread.calls.empty() and not thread.guests and thread.keeper is None:
                        self._threads.remove(thread)
                        return None
                continue
            with self._lock:
                if call.guest.thread is thread and thread.is_open_to(call.guest):
                    return call
                self._route(call)

    def _make(self, call: _Call, thread: _Thread) -> None:
        guest, future = call.guest, call.future
        finish: Callable[[], None] | None = None
        connections.enter(guest.connections)
        guest.connections.resume()
        if future.set_running_or_notify_cancel():
            try:
                finish = partial(future.set_result, forks.call(call.function))
            except BaseException as error:
                finish = partial(future.set_exception, error)
        self._settle(guest, thread, future)
        connections.enter(None)
        if finish:
            finish()

    def _settle(self, guest: _Guest, thread: _Thread, future: Future[Any]) -> None:
        """After a call, either let the job keep the thread or ready it for other jobs."""
        keeps = not guest.ended and (loops.is_running() is not None or not guest.connections.pause())
        with self._lock:
            if not guest.ended:
                guest.unfinished.discard(future)
                self._set_keeper(thread, guest if keeps else None)
                return
        loops.disown()
        if guest.job:
            guest.job.left_open = guest.job.left_open or guest.connections.unfinished()
        guest.connections.end()
        with self._lock:
            guest.unfinished.discard(future)
            self._set_keeper(thread, None)

    def _set_keeper(self, thread: _Thread, keeper: _Guest | None) -> None:
        was_kept, thread.keeper = thread.keeper is not None, keeper
        if was_kept and keeper is None:
            self._route_waiting()

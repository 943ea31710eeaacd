"""Waiting for a run to end. One thread with one connection serves all the waiters of a process."""

import asyncio
import logging
import os
import selectors
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

from asgiref.sync import sync_to_async
from django.db import Error
from django.db.models import Model
from django.utils.asyncio import async_unsafe

from django_queuety import db
from django_queuety.db.table import Table
from django_queuety.exceptions import QueuetyError
from django_queuety.units import to_seconds
from django_queuety.vocabulary import ENDED_CHANNEL, LIVE

logger = logging.getLogger("django_queuety")

Timeout = float | timedelta | None
Ending = dict[str, Any] | None  # The run's changing fields, or None if it does not exist.

_UNREAD = ("id", "name", "idempotency_key", "unique_key", "created_at", "definition", "stored_state")
_QUICKEST_POLL, _SLOWEST_POLL = 0.005, 0.1
_IDLE_SECONDS = 2.0  # Then the connection is closed, so that it keeps no test database from being dropped.


@async_unsafe("wait() would block the event loop. Use `await run.wait_async()`.")
def wait(run: Model, timeout: Timeout) -> Ending:
    seconds = _seconds(timeout)
    ended = _look(run, connect=False)
    if not ended:
        with _watcher.watching(run) as future, suppress(TimeoutError):
            return future.result(seconds)
        ended = _look(run, connect=True)
    return _ending(ended, run.pk, seconds)


async def wait_async(run: Model, timeout: Timeout) -> Ending:
    seconds = _seconds(timeout)
    ended = await sync_to_async(_look)(run, connect=False)
    if not ended:
        with _watcher.watching(run) as future, suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.wrap_future(future), seconds)
        ended = await sync_to_async(_look)(run, connect=True)
    return _ending(ended, run.pk, seconds)


def _seconds(timeout: Timeout) -> float | None:
    try:
        return None if timeout is None else max(0.0, to_seconds(timeout, signed=True))
    except ValueError as error:
        raise ValueError(f"timeout {error}, not {timeout!r}.") from None


def _ending(ended: dict[int, Ending], run_id: int, seconds: float | None) -> Ending:
    if not ended:
        raise TimeoutError(
            f"Workflow run {run_id} did not end within {seconds:g} s. `manage.py queuety status {run_id}` says why."
        )
    return ended[run_id]


def _look(run: Model, *, connect: bool) -> dict[int, Ending]:
    """Check on the caller's own connection. A hundred waiting threads should not open a hundred."""
    session = db.borrow()
    if session.connection.connection is None and not connect:
        return {}
    try:
        ended = _read_ended(session, type(run), [run.pk])
    except Error as error:
        if session.in_transaction or not (session.is_outage(error) or session.is_contention(error)):
            raise
        session.close()
        return {}
    if not ended and session.in_transaction:
        raise QueuetyError(
            "Cannot wait for a run inside a transaction: workers do not see what it has not committed. "
            "Wait after the commit; in a test, call django_queuety.testing.drain() first."
        )
    return ended


@cache
def _reading(model: type[Model]) -> tuple[str, tuple[str, ...]]:
    """The query for what can change in a run, and the attributes that it gives. A live run's state is left unread."""
    table = Table(model)
    names = tuple(name for name in table.fields if name not in _UNREAD)
    state = f"CASE WHEN status IN {LIVE} THEN '' ELSE stored_state END"
    return f"SELECT id, {table.columns(names)}, {state} FROM {table} WHERE id IN :ids", (*names, "stored_state")


def _read_ended(session: db.Session, model: type[Model], run_ids: Iterable[int]) -> dict[int, Ending]:
    sql, names = _reading(model)
    ended: dict[int, Ending] = dict.fromkeys(run_ids)
    for run_id, *values in session.query(sql, ids=list(ended)):
        fields = dict(zip(names, values, strict=True))
        if fields["status"] in LIVE:
            del ended[run_id]
        else:
            ended[run_id] = fields | {"finished_at": session.from_column(fields["finished_at"])}
    return ended


class _Watcher:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._waiters: dict[int, set[Future[Ending]]] = {}
        self._unchecked: set[int] = set()
        self._bell: socket.socket | None = None  # Set while the thread runs.

    @contextmanager
    def watching(self, run: Model) -> Iterator[Future[Ending]]:
        future: Future[Ending] = Future()
        self._model, run_id = type(run), run.pk
        with self._lock:
            if self._bell is None:
                self._bell, ear = socket.socketpair()
                self._bell.setblocking(False)
                threading.Thread(target=self._run, args=(self._bell, ear), name="queuety-wait", daemon=True).start()
            if not self._unchecked:
                with suppress(BlockingIOError):  # A busy thread has yet to hear the earlier rings.
                    self._bell.send(b"!")
            self._waiters.setdefault(run_id, set()).add(future)
            self._unchecked.add(run_id)
        try:
            yield future
        finally:
            with self._lock:
                self._waiters[run_id].discard(future)
                if not self._waiters[run_id]:
                    del self._waiters[run_id]

    def _run(self, bell: socket.socket, ear: socket.socket) -> None:
        with bell, ear:
            while self._bell is bell:
                try:
                    with closing(db.open_session()) as session, selectors.DefaultSelector() as selector:
                        self._serve(session, selector, ear)
                except Exception as error:
                    logger.warning("Cannot check on the awaited runs, and will try again: %s", error)
                    time.sleep(0.5)
                    self._retire()

    def _serve(self, session: db.Session, selector: selectors.BaseSelector, ear: socket.socket) -> None:
        selector.register(ear, selectors.EVENT_READ)
        descriptor = session.listen(ENDED_CHANNEL)
        if descriptor is not None:
            selector.register(descriptor, selectors.EVENT_READ)
        last_poll = 0.0
        last_needed = last_arrival = time.monotonic()
        while time.monotonic() < last_needed + _IDLE_SECONDS or not self._retire():
            hints = session.notifications()
            now = time.monotonic()
            with self._lock:
                wanted, self._unchecked = self._unchecked, set()
                last_arrival = now if wanted else last_arrival
                interval = session.poll_interval
                if descriptor is None:  # Polling is all there is, so add only a small share to any wait.
                    interval = min(interval, max(_QUICKEST_POLL, min((now - last_arrival) / 20, _SLOWEST_POLL)))
                if now >= last_poll + interval or "" in hints:
                    wanted, last_poll = set(self._waiters), now
                elif hints:
                    wanted |= {run_id for hint in hints for run_id in _ids(hint) if run_id in self._waiters}
                if self._waiters:
                    last_needed = now
                # Taken before the read: one who comes later may have retried the run that the read saw as failed.
                futures = {run_id: list(self._waiters[run_id]) for run_id in wanted & self._waiters.keys()}
            if futures:
                _deliver(_read_ended(session, self._model, futures), futures)
            elif any(key.fileobj is ear for key, _ in selector.select(min(last_poll + interval - now, _IDLE_SECONDS))):
                ear.recv(4096)

    def _retire(self) -> bool:
        with self._lock:
            if not self._waiters:
                self._bell, self._unchecked = None, set()
            return self._bell is None


def _deliver(ended: dict[int, Ending], futures: dict[int, list[Future[Ending]]]) -> None:
    for run_id, ending in ended.items():
        for future in futures[run_id]:
            with suppress(InvalidStateError):  # Its waiter gave up, or has yet to take an earlier delivery.
                future.set_result(ending)


def _ids(hint: str) -> Iterator[int]:
    return map(int, filter(str.isdecimal, hint.split(",")))


_watcher = _Watcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watcher.reset)

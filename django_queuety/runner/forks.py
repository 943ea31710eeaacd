"""A process that a handler forks opens its own database connections, and ends where the handler does.

It shares its parent's slots and channel, so it must never go on into the code that called the handler.
"""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from django.db import connections as django_connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import compat, context
from django_queuety.db.reuse.base import driver_of
from django_queuety.runner import connections

T = TypeVar("T")

_depth = 0  # How many forks lie behind this process. Reading it is cheaper than asking for the process's id.
_inherited: list[object] = []  # Freeing one of the parent's connections might close it, or roll it back.


def _count_fork() -> None:
    global _depth
    _depth += 1


def _leave_connections_to_the_parent() -> None:
    """The job's wrappers keep their attributes, such as a tenant, and connect afresh when they are next used."""
    job = connections.current()
    if job is None and context.running.get(None) is None:
        return
    connections.enter(None)
    for settings in django_connections.settings.values():
        settings["OPTIONS"].pop("pool", None)  # The pool holds the parent's connections.
    for wrapper in django_connections.all(initialized_only=True):
        if not _is_in_memory(wrapper):
            _disconnect(wrapper)
    for alias, loan in job.loans.items() if job else ():
        if not _is_in_memory(loan.wrapper):
            loan.dissolve()
            _disconnect(loan.wrapper)
        django_connections[alias] = loan.wrapper


def _is_in_memory(wrapper: BaseDatabaseWrapper) -> bool:
    """The fork has its own copy of such a database, which only the inherited connection reaches."""
    return wrapper.vendor == "sqlite" and wrapper.is_in_memory_db()  # type: ignore[attr-defined]


def _disconnect(wrapper: BaseDatabaseWrapper) -> None:
    """Let go of a connection without a word to the server."""
    _inherited.append(wrapper.connection)
    # Then not even an inherited cursor can write to the parent's socket. There may be no socket, or a closed one.
    with suppress(Exception), open(os.devnull, "rb") as nowhere:
        os.dup2(nowhere.fileno(), driver_of(wrapper).fileno(), inheritable=False)
    wrapper.settings_dict["OPTIONS"].pop("pool", None)
    compat.attach(wrapper, None)
    compat.move_to_this_thread(wrapper)
    wrapper.close()  # This is where a backend forgets what it knew of a session, as django-tenants does.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)
    os.register_at_fork(after_in_child=_leave_connections_to_the_parent)


def call(function: Callable[..., T], arguments: tuple[Any, ...] = ()) -> T:
    """Call `function`, and come back only in the process that called it."""
    depth = _depth
    try:
        value = function(*arguments)
    except BaseException as error:
        if depth != _depth:
            _exit(error)
        raise
    if depth != _depth:
        _exit(None)
    return value


async def acall(function: Callable[..., Any], arguments: tuple[Any, ...] = ()) -> Any:
    """As `call`, for a function whose result is awaited."""
    depth = _depth
    try:
        value = await function(*arguments)
    except BaseException as error:
        if depth != _depth:
            _exit(error)
        raise
    if depth != _depth:
        _exit(None)
    return value


def _exit(error: BaseException | None) -> NoReturn:
    """End as Python ends a script that returned, or that raised `error`."""
    status = 1
    try:
        code = error.code if isinstance(error, SystemExit) else error
        if code is None or isinstance(code, int):
            status = (code or 0) & 0xFF
        elif code is error:
            traceback.print_exception(error)
        else:
            print(code, file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status)

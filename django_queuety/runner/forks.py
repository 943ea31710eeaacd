"""A process that a handler made with `os.fork()` ends where the handler does.

It shares its parent's connections, slots and channel, so it must never go on into the code that called the handler.
"""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_depth = 0  # How many forks lie behind this process. Reading it is cheaper than asking for the process's id.


def _count_fork() -> None:
    global _depth
    _depth += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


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

"""From an exception to the end of an attempt. Nothing here may raise, whatever the exception does."""

import os
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, TracebackType
from typing import TYPE_CHECKING

from django.db import Error

from django_queuety import db
from django_queuety.definition import HandlerPlan
from django_queuety.engine.messages import End, Failure
from django_queuety.exceptions import DefinitionError, PermanentError, RetryAfter, SerializationError
from django_queuety.options import class_path
from django_queuety.text import printable, storable

if TYPE_CHECKING:
    from django_queuety.runner.job import RunningJob

_MESSAGE_LIMIT = 4_000
_TRACEBACK_LIMIT = 20_000
_PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"
_RUNNER = f"{Path(__file__).parent}{os.sep}"
_LIBRARIES = (_PACKAGE, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))

# Formatting frames is slow, and the branches of a fan-out tend to fail in the same ones.
_formatted: dict[tuple[tuple[CodeType, int], ...], tuple[str, str]] = {}


class Unimportable(Exception):
    """Its argument is a handler's path, and its cause says why."""


class NotStarted(Exception):
    """It is too late to call the handler."""


class CommitRefused(Exception):
    """An atomic handler's success was not accepted."""


def timed_out(plan: HandlerPlan, stack: Sequence[traceback.FrameSummary] = ()) -> Failure:
    """`stack` is where its thread is now. Only the frames below the runner's own are shown."""
    below = next((n for n in range(len(stack), 0, -1) if stack[n - 1].filename.startswith(_RUNNER)), 0)
    frames = "".join(traceback.format_list(stack[below:]))
    text = frames and f"Where it was (most recent call last):\n{frames}"
    seconds = plan.options.timeout
    message = f"The attempt passed its timeout of {seconds:g} s." if seconds else "The attempt was stopped."
    return Failure("JobTimeout", message, plan.path, storable(text, _TRACEBACK_LIMIT))


def classify(error: BaseException, job: "RunningJob") -> tuple[End, Failure | None]:
    plan = job.plan
    if isinstance(error, NotStarted):
        return End.RETURNED, None
    if isinstance(error, Unimportable) and error.__cause__:
        cause = describe(error.__cause__)
        message = f"Cannot import the handler {plan.path}: {cause.error_type}: {cause.message}"
        message += ". If the code is newer than the worker, restart the worker."
        return End.UNIMPORTABLE, Failure("ImportError", message, plan.path, cause.traceback)
    if isinstance(error, RetryAfter):
        return End.DEFERRED, describe(error)._replace(delay=getattr(error, "seconds", 0.0))
    if isinstance(error, CommitRefused) or _is_database_trouble(error, plan):
        return End.INTERRUPTED, describe(error)
    retry_on = plan.options.retry_on
    hopeless = isinstance(error, PermanentError | SerializationError | DefinitionError) or (
        retry_on is not None and not any(class_path(kind) in retry_on for kind in type(error).__mro__)
    )
    return End.FATAL if hopeless else End.FAILED, describe(error)


def _is_database_trouble(error: BaseException, plan: HandlerPlan) -> bool:
    """A lost connection is a kind of crash. An atomic job that lost a lock has rolled back, and can run again."""
    if not isinstance(error, Error):
        return False
    session = db.borrow()
    return session.is_outage(error) or (plan.options.atomic and session.is_contention(error))


def describe(error: BaseException) -> Failure:
    name = storable(type(error).__name__, 200)
    try:
        message = storable(str(error), _MESSAGE_LIMIT)
    except BaseException:
        message = f"<{name} whose text cannot be read>"
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    place, text = _format_frames(frames)
    try:
        if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup) or hasattr(error, "__notes__"):
            text = "".join(traceback.format_exception(type(error), error, frames))
        else:
            text += f"{name}: {message}\n"
    except BaseException:
        text += f"{name}: {message}\n"
    return Failure(name, message, place, storable(text, _TRACEBACK_LIMIT))


def for_log(failure: Failure) -> str:
    """Its traceback, to follow a log line. It is indented, so that no exception's text can pass for a line."""
    return printable(f"\n{failure.traceback}".rstrip(), multiline=True).replace("\n", "\n    ")


def _format_frames(frames: TracebackType | None) -> tuple[str, str]:
    """The innermost place in the project's own code, and the traceback's text."""
    walked = list(traceback.walk_tb(frames))
    key = tuple((frame.f_code, line) for frame, line in walked)
    found = _formatted.get(key)
    if found is None:
        own = [entry for entry in walked if not entry[0].f_code.co_filename.startswith(_LIBRARIES)]
        place = ""
        for frame, line in (own or walked)[-1:]:
            place = f"{frame.f_globals.get('__name__')}:{line} in {frame.f_code.co_name}"
        found = storable(place, 500), "Traceback (most recent call last):\n" + "".join(traceback.format_tb(frames))
        if len(_formatted) > 256:
            _formatted.clear()
        _formatted[key] = found
    return found

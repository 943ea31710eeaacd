"""From an exception to the end of an attempt.

Nothing here may raise, whatever the exception does, and a `Failure` holds only plain values, since it crosses to the
coordinator. An exception can override any attribute, `__class__` too, so its real type is what counts.
"""

import logging
import os
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType, TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from django.db import Error

from django_queuety import db
from django_queuety.definition import backoff
from django_queuety.definition.plan import HandlerPlan
from django_queuety.engine.messages import End, Failure
from django_queuety.exceptions import DefinitionError, PermanentError, RetryAfter, SerializationError
from django_queuety.runner import failure_log
from django_queuety.text import class_path, storable
from django_queuety.units import to_delay

if TYPE_CHECKING:
    from django_queuety.runner.job import RunningJob

_T = TypeVar("_T")

# The gravest member of a group decides: another attempt would not mend a permanent error beside a passing one.
_GRAVEST_FIRST = (End.FATAL, End.FAILED, End.INTERRUPTED, End.DEFERRED)
_MEMBERS_SHOWN = 5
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


class _Verdict(NamedTuple):
    """What one exception asks for."""

    end: End
    error: BaseException
    delay: float = 0.0
    complaint: str = ""  # Why it did not get what it asked for.


def classify(error: BaseException, job: "RunningJob") -> tuple[End, Failure | None]:
    """How the attempt ends. This is the last place that has the exception, so a handler's failure is logged here."""
    if type(error) is NotStarted:
        return End.RETURNED, None
    if type(error) is Unimportable and error.__cause__ is not None:
        cause = describe(error.__cause__)
        message = f"Cannot import the handler {job.plan.path}: {cause.error_type}: {cause.message}"
        message += ". If the code is newer than the worker, restart the worker."
        return End.UNIMPORTABLE, Failure("ImportError", message, job.plan.path, cause.traceback)
    verdicts = [_judge(member, error, job) for member in _members(error)]
    verdicts.sort(key=lambda verdict: (_GRAVEST_FIRST.index(verdict.end), -verdict.delay))
    end, failure = verdicts[0].end, _describe_verdicts(error, verdicts)
    if end in (End.FAILED, End.FATAL):
        final = end == End.FATAL or job.attempt >= job.plan.options.max_attempts
        failure = failure_log.log_attempt(error, failure, job, final=final)
    return end, failure


def log_exception(error: BaseException, line: str, *arguments: object) -> None:
    """As `logger.exception`, but it never raises, and no text in the exception or the arguments can forge a line."""
    failure_log.write(logging.ERROR, line, arguments, error, describe(error))


def _members(error: BaseException) -> list[BaseException]:
    """The exceptions in a group and in its inner groups, in order. Any other exception is its own one member."""
    members, waiting = [], [error]
    seen = set()
    while waiting:
        member = waiting.pop()
        if id(member) in seen:
            continue
        seen.add(id(member))
        kind = type(member)
        if issubclass(kind, BaseExceptionGroup) and not issubclass(kind, PermanentError | RetryAfter):
            waiting += reversed(_built_in(BaseExceptionGroup, "exceptions", member))
        else:
            members.append(member)
    return members


def _judge(member: BaseException, raised: BaseException, job: "RunningJob") -> _Verdict:
    """`raised` is the member itself, or its group. `retry_on` may name the class of either."""
    kind, options = type(member), job.plan.options
    if issubclass(kind, RetryAfter):
        return _judge_deferral(member, job)
    if kind is CommitRefused or _or_else(False, _is_database_trouble, member, job.plan):
        return _Verdict(End.INTERRUPTED, member)
    hopeless = issubclass(kind, PermanentError | SerializationError | DefinitionError) or (
        options.retry_on is not None and not any(_is_among(error, options.retry_on) for error in (member, raised))
    )
    return _Verdict(End.FATAL if hopeless else End.FAILED, member)


def _judge_deferral(error: Any, job: "RunningJob") -> _Verdict:
    """A subclass may have put anything in `seconds`, so it is checked again."""
    try:
        delay = to_delay(error.seconds)
    except BaseException as problem:
        return _Verdict(End.FAILED, error, complaint=f"Its seconds cannot be used: {_message(problem)}")
    if delay is None:
        delay = backoff.delay(job.plan.options.backoff, job.plan.options.backoff_base, job.attempt)
    return _Verdict(End.DEFERRED, error, float(delay))


def _is_among(error: BaseException, paths: Sequence[str]) -> bool:
    return any(_or_else("", class_path, base) in paths for base in _built_in(type, "__mro__", type(error)))


def _is_database_trouble(error: BaseException, plan: HandlerPlan) -> bool:
    """A lost connection is a kind of crash. An atomic job that lost a lock has rolled back, and can run again."""
    if not isinstance(error, Error):
        return False
    session = db.borrow()
    return session.is_outage(error) or (plan.options.atomic and session.is_contention(error))


def _describe_verdicts(raised: BaseException, verdicts: list[_Verdict]) -> Failure:
    """The member that decided gives the type and the place. The message names the others, and the traceback has all."""
    decisive, *others = verdicts
    failure = describe(decisive.error)
    if decisive.error is not raised:
        group = describe(raised)
        failure = failure._replace(place=failure.place or group.place, traceback=group.traceback)
    message = decisive.complaint or failure.message
    if others:
        shown = [f"{_name(other.error)}: {storable(_message(other.error), 200)}" for other in others[:_MEMBERS_SHOWN]]
        if len(others) > _MEMBERS_SHOWN:
            shown.append(f"and {len(others) - _MEMBERS_SHOWN:,} more")
        message += f" (raised with {'; '.join(shown)})"
    return failure._replace(message=message, delay=decisive.delay)


def describe(error: BaseException) -> Failure:
    name, message = _name(error), _message(error)
    frames = _built_in(BaseException, "__traceback__", error)
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    place, stack = _or_else(("", ""), _format_frames, frames)
    text = _or_else("", _format_related, error, frames) or f"{stack}{name}: {message}\n"
    return Failure(name, message, place, storable(text, _TRACEBACK_LIMIT))


def _name(error: BaseException) -> str:
    return storable(_built_in(type, "__name__", type(error)), 200)


def _message(error: BaseException) -> str:
    return storable(_or_else(f"<{_name(error)} whose text cannot be read>", str, error), _MESSAGE_LIMIT)


def _built_in(base: type, attribute: str, instance: object) -> Any:
    """The attribute as Python itself keeps it, whatever a subclass has put in its place."""
    return vars(base)[attribute].__get__(instance)


def _or_else(fallback: _T, function: Callable[..., _T], *arguments: object) -> _T:
    """For a call that runs an exception's own code, which may raise anything."""
    try:
        return function(*arguments)
    except BaseException:
        return fallback


def _format_related(error: BaseException, frames: TracebackType | None) -> str:
    """The whole text of an exception that has a cause, members or notes. It is slow, so a plain one gets none."""
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup) or hasattr(error, "__notes__"):
        return "".join(traceback.format_exception(type(error), error, frames))
    return ""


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

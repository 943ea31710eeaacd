"""Logging an exception in the process that caught it, since no other has the exception itself.

A fan-out can fail a million times in one way. So a process logs the first failure of each kind in a step, and the
worker's coordinator counts the rest. The class of a failure tells the coordinator which of the two it is.
"""

import logging
import threading
from typing import TYPE_CHECKING

from django_queuety.engine.messages import Failure
from django_queuety.text import printable
from django_queuety.units import SECOND, monotonic_us

if TYPE_CHECKING:
    from django_queuety.runner.job import RunningJob

logger = logging.getLogger("django_queuety")

QUIET_US = 30 * SECOND  # For this long after a failure is logged, more like it are only counted.

_quiet_until_us: dict[tuple[str, str, str, bool], int] = {}
_lock = threading.Lock()


class Logged(Failure):
    """A failure that has had its line in the log."""

    __slots__ = ()


class Repeated(Failure):
    """A failure like one that has just had its line in the log."""

    __slots__ = ()


def log_attempt(error: BaseException, failure: Failure, job: "RunningJob", *, final: bool) -> Failure:
    """Return the failure to report. If logging breaks it stays a plain one, which the coordinator logs."""
    if not _is_first((job.step, failure.error_type, failure.place, final)):
        return Repeated._make(failure)
    line = "Run %s, step %s (%s), branch %s %s: %s: %s"
    arguments = job.workflow_id, job.step, job.plan.path, job.index, verdict(final), failure.error_type, failure.message
    return Logged._make(failure) if write(level(final), line, arguments, error, failure) else failure


def forget() -> None:
    """Log the next failure of every kind, whatever came before."""
    with _lock:
        _quiet_until_us.clear()


def level(final: bool) -> int:
    return logging.ERROR if final else logging.WARNING


def verdict(final: bool) -> str:
    return "failed for good" if final else "will run again"


def for_log(failure: Failure) -> str:
    """Its traceback, to follow a log line. It is indented, so that no exception's text can pass for a line."""
    return printable(f"\n{failure.traceback}".rstrip(), multiline=True).replace("\n", "\n    ")


def write(severity: int, line: str, arguments: tuple[object, ...], error: BaseException, failure: Failure) -> bool:
    """Log a record that has `exc_info`. False if one of the project's logging handlers raised."""
    if not logger.isEnabledFor(severity):
        return True
    try:
        arguments = tuple(printable(value) if isinstance(value, str) else value for value in arguments)
        exc_info = type(error), error, error.__traceback__
        file, number, function, _ = logger.findCaller()
        record = logger.makeRecord(logger.name, severity, file, number, line, arguments, exc_info, function)
        # A formatter prints this where it is set. Otherwise it would print the exception's own text, unescaped.
        record.exc_text = for_log(failure).removeprefix("\n")
        logger.handle(record)
    except BaseException:
        return False
    return True


def _is_first(kind: tuple[str, str, str, bool]) -> bool:
    now = monotonic_us()
    with _lock:
        if _quiet_until_us.get(kind, 0) > now:
            return False
        for expired in [other for other, until in _quiet_until_us.items() if until <= now]:
            del _quiet_until_us[expired]
        _quiet_until_us[kind] = now + QUIET_US
    return True

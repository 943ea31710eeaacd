"""Notifications on PostgreSQL. Each is only a hint: whoever waits for one also polls, so a miss costs a moment."""

import logging
from dataclasses import dataclass
from typing import ClassVar

from django.db import Error, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import compat
from django_queuety.db.session import Statement
from django_queuety.text import printable, summary_of
from django_queuety.units import SECOND, monotonic_us
from django_queuety.vocabulary import READY_GAP_US, WORK_READY

logger = logging.getLogger("django_queuety")

_RECENT_CALLBACKS = 20  # How far back to look for the same hint, so that a long transaction stays linear.
_WARNING_GAP_US = 60 * SECOND


class Pause:
    """Lets something happen at most once in so long."""

    def __init__(self, gap_us: int) -> None:
        self._gap_us = gap_us
        self._last_us: int | None = None

    def is_over(self) -> bool:
        """If it is, the next one starts."""
        now = monotonic_us()
        if self._last_us is not None and now - self._last_us < self._gap_us:
            return False
        self._last_us = now
        return True


_between_warnings = Pause(_WARNING_GAP_US)


def report_miss(reason: str) -> None:
    if _between_warnings.is_over():
        logger.warning("A notification was not sent, so its news waits for the next poll: %s", printable(reason))


def statement(channel: str, payload: str) -> Statement:
    return "SELECT pg_notify(:channel, :payload)", {"channel": channel, "payload": payload}


@dataclass(frozen=True)
class CallersHint:
    """A hint that goes out on a project's connection, and never fails the project's transaction."""

    connection: BaseDatabaseWrapper
    channel: str
    payload: str
    _between_ready_hints: ClassVar[Pause] = Pause(READY_GAP_US)

    def send_after_commit(self) -> None:
        recent = compat.latest_commit_callbacks(self.connection, _RECENT_CALLBACKS)
        if not any(getattr(callback, "__self__", None) == self for callback in recent):
            transaction.on_commit(self._send_now, self.connection.alias, robust=True)

    def send_with_commit(self) -> None:
        """For a transaction that is managed by hand, which has no `on_commit`. A full queue would fail its commit."""
        with self.connection.cursor() as cursor:
            sql = "SELECT pg_notify(%s, %s) WHERE pg_notification_queue_usage() < 0.5"
            cursor.execute(sql, [self.channel, self.payload])
            if not cursor.fetchall():
                report_miss("the NOTIFY queue is more than half full")

    def _send_now(self) -> None:
        if self.payload == WORK_READY and not self._between_ready_hints.is_over():
            return
        try:
            with self.connection.cursor() as cursor:
                cursor.execute("SELECT pg_notify(%s, %s)", [self.channel, self.payload])
        except Error as error:
            report_miss(summary_of(error))

"""Database errors that are about no run: what to say of them, and when to try again.

In an outage the worker can tell nobody, and its silence speaks for it. Otherwise the database answers but takes no
tick, as with a full disk, a missing right or a locked table. Then the heartbeat says that the worker cannot record.
"""

import logging

from django_queuety.text import printable, summary_of
from django_queuety.units import SECOND, monotonic_us

logger = logging.getLogger("django_queuety")

_LEAST_BACKOFF_US = SECOND // 20
_MOST_BACKOFF_US = 2 * SECOND


class Trouble:
    def __init__(self, timeout_us: int) -> None:
        self.reason = ""  # Why the worker cannot record.
        self.resume_us = monotonic_us()  # The database is left alone until then.
        # It must be back before a worker that was quicker to reconnect starts to judge the others.
        self._most_backoff_us = min(_MOST_BACKOFF_US, timeout_us // 4)
        self._lock_patience_us = timeout_us // 3
        self._backoff_us = 0
        self._is_lost = False
        self._locked_since_us: int | None = None

    def on_outage(self, error: BaseException) -> None:
        if not self._is_lost:
            logger.warning("Lost the database, and will keep trying: %s", printable(" ".join(str(error).split())))
        self._is_lost = True
        self._back_off()

    def on_error(self, error: BaseException) -> None:
        self._cannot_record(summary_of(error))
        self._back_off()

    def on_busy(self, error: BaseException) -> None:
        now = monotonic_us()
        self._locked_since_us = self._locked_since_us or now
        if now - self._locked_since_us > self._lock_patience_us:
            self._cannot_record(f"something else keeps a lock that it needs ({summary_of(error)})")

    def on_tick(self) -> None:
        if self._is_lost:
            logger.info("The database is back.")
        if self.reason:
            logger.info("The worker can record results again.")
        self.reason, self._is_lost, self._backoff_us, self._locked_since_us = "", False, 0, None

    def _cannot_record(self, reason: str) -> None:
        if not self.reason:
            logger.error("The worker cannot record results, and will keep trying: %s", printable(reason))
        self.reason = reason

    def _back_off(self) -> None:
        self._backoff_us = min(max(2 * self._backoff_us, _LEAST_BACKOFF_US), self._most_backoff_us)
        self.resume_us = monotonic_us() + self._backoff_us

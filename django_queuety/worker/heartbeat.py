"""Telling the other workers that this one lives, and taking over from those that do not."""

import logging
from collections.abc import Collection, Iterable

from django_queuety import conf
from django_queuety.db import Session
from django_queuety.engine import presence, suspects
from django_queuety.engine.messages import LeaseKey, Reports
from django_queuety.text import printable
from django_queuety.units import SECOND, monotonic_us, to_us

logger = logging.getLogger("django_queuety")


class Heartbeat:
    def __init__(self, session: Session, identity: presence.Identity) -> None:
        self.timeout_us = to_us(conf.get().WORKER_TIMEOUT)
        self.due_us = monotonic_us()
        self._session = session
        self._identity = identity
        self._last_us: int | None = None
        self._unbroken_since_us = monotonic_us()

    def beat(self, condition: presence.Condition, leases: Collection[LeaseKey], job_ids: Iterable[int]) -> Reports:
        """`leases` and `job_ids` are what the worker has in hand. Returns outcomes for the leases that nobody has."""
        session = self._session
        presence.beat(session, self._identity, condition)
        now = monotonic_us()
        silence = 0 if self._last_us is None else now - self._last_us
        if self._last_us is None or silence > self.timeout_us // 2:
            self._unbroken_since_us = now
        self._last_us = now
        if silence > self.timeout_us:
            logger.warning(
                "No heartbeat got through for %.0f s. Others may have taken over this worker's jobs.", silence / SECOND
            )
            suspects.acquit(session, job_ids)
        # An outage silences everyone, so only a worker that was heard all along may judge the others.
        may_judge = now - self._unbroken_since_us >= self.timeout_us
        for name in presence.dismiss_silent(session) if may_judge else ():
            logger.warning("Worker %s has been silent for WORKER_TIMEOUT. Reclaiming its jobs.", printable(name))
        strays = presence.find_strays(session, self._identity.id, leases, judge_others=may_judge)
        self.due_us = now + self.timeout_us // 6
        return strays

"""The coordinator's dealings with the database, and when each is due."""

import logging
import selectors
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import Error

from django_queuety import conf, db
from django_queuety.engine import presence
from django_queuety.engine.messages import Outcome, Reports
from django_queuety.engine.tick import Engine
from django_queuety.text import printable
from django_queuety.units import SECOND, monotonic_us, to_us
from django_queuety.vocabulary import WORK_CHANNEL, WORK_STOPPED
from django_queuety.worker.capacity import MOST_CLAIMED, Capacity
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.lease_part import LeasePart
from django_queuety.worker.log import TickLog
from django_queuety.worker.supervisor import Supervisor
from django_queuety.worker.tick_timer import TickTimer

logger = logging.getLogger("django_queuety")

_WATCH_US = SECOND // 4  # How often it asks whether its jobs are still wanted, notifications aside.
_UNHEARD_POLL_US = SECOND // 10  # Behind a pooler, where no notification arrives.
_MOST_BACKOFF_US = 2 * SECOND


class Bookkeeper:
    def __init__(self, config: WorkerConfig, identity: presence.Identity, selector: selectors.BaseSelector) -> None:
        self.supervisor = Supervisor(config, selector, self._take_outcomes)
        self.stopping = False
        self.reports: Reports = {}
        self.log = TickLog()
        self.session = db.open_session()
        self._identity = identity
        self._selector = selector
        self._capacity = Capacity(config, self.supervisor.room)
        self._engine = Engine(self.session, identity.id, self._capacity)
        self._timeout_us = to_us(conf.get().WORKER_TIMEOUT)

        self._idle = False  # Its last tick found nothing to claim.
        self._connected = False
        self._descriptor: int | None = None
        self._backoff_us = 0
        self._timer = TickTimer()
        self._beat_us = self._watch_us = self._resume_us = monotonic_us()  # When each is next due.
        self._last_beat_us: int | None = None
        self._beating_since_us = monotonic_us()

    def due_us(self) -> int:
        watch = self._watch_us if any(self.supervisor.parts()) else self._beat_us
        return max(self._resume_us, min(self._timer.due_us, self._beat_us, watch))

    def hurry(self) -> None:
        self._timer.hurry()
        self._beat_us = monotonic_us()

    def work(self) -> None:
        """Do what is due. After a fault it keeps its results, and tries again later."""
        if monotonic_us() >= self._resume_us:
            with self._surviving_faults():
                self._work()

    def is_drained(self) -> bool:
        """Whether nothing is due or running, here or on any other worker."""
        if not self._idle or self.reports or any(not part.revoked for part in self.supervisor.parts()):
            return False
        self._idle = False  # Ask once for each tick.
        with self._surviving_faults():
            return not presence.has_work(self.session, self._capacity.queues)
        return False

    @contextmanager
    def _surviving_faults(self) -> Iterator[None]:
        try:
            yield
        except db.Busy:
            if self.session.single_writer:  # The job that holds the lock may be the one to stop.
                self.supervisor.revoke_expired()
            self._timer.on_busy()
        except Error as error:
            if not self._backoff_us:
                logger.warning("Lost the database, and will keep trying: %s", printable(" ".join(str(error).split())))
            self.disconnect()
            # It must be back before a worker that was quicker to reconnect starts to judge the others.
            most = min(_MOST_BACKOFF_US, self._timeout_us // 4)
            self._backoff_us = min(max(2 * self._backoff_us, SECOND // 20), most)
            self._resume_us = monotonic_us() + self._backoff_us
        else:
            if self._backoff_us:
                logger.info("The database is back.")
                self._backoff_us = 0

    def disconnect(self) -> None:
        if self._descriptor is not None:
            self._selector.unregister(self._descriptor)
        self._connected, self._descriptor, self._idle = False, None, False
        self.session.close()

    def _work(self) -> None:
        if not self._connected:
            self._descriptor, self._connected = self.session.listen(WORK_CHANNEL), True
            if self._descriptor is not None:
                self._selector.register(self._descriptor, selectors.EVENT_READ)
            self.hurry()
        self._hear()
        if monotonic_us() >= self._beat_us:
            self._beat()
        if self.supervisor.gained_room or monotonic_us() >= self._timer.due_us:
            self._tick()
        if monotonic_us() >= self._watch_us:
            if steps := self.supervisor.step_ids():
                self.supervisor.apply(presence.view_steps(self.session, steps), self._identity.id)
            self._watch_us = monotonic_us() + _WATCH_US
        self.supervisor.send()
        self._hear()  # Notifications that came with an answer will not wake the selector.

    def _hear(self) -> None:
        for hint in self.session.notifications() if self._descriptor is not None else ():
            if hint == WORK_STOPPED:
                self._watch_us = monotonic_us()
            else:
                self._timer.on_hint()

    def _beat(self) -> None:
        parts = list(self.supervisor.parts())
        running = sum(len(part.pending) for part in parts)
        presence.beat(self.session, self._identity, running=running, stopping=self.stopping)
        now = monotonic_us()
        silence = 0 if self._last_beat_us is None else now - self._last_beat_us
        if silence > self._timeout_us:
            logger.warning(
                "No heartbeat got through for %.0f s. Others may have taken over this worker's jobs.", silence / SECOND
            )
        if self._last_beat_us is None or silence > self._timeout_us // 2:
            self._beating_since_us = now
        self._last_beat_us = now
        # An outage silences everyone, so only a worker that was heard all along may judge the others.
        judge = now - self._beating_since_us >= self._timeout_us
        for name in presence.dismiss_silent(self.session) if judge else ():
            logger.warning("Worker %s has been silent for WORKER_TIMEOUT. Reclaiming its jobs.", printable(name))
        in_hand = {part.key for part in parts} | self.reports.keys()
        if strays := presence.find_strays(self.session, self._identity.id, in_hand, judge_others=judge):
            self.reports |= strays
            self._timer.hurry()
        self._beat_us = now + self._timeout_us // 6
        self._engine.cache.trim()
        self.log.summarise()

    def _take_outcomes(self, part: LeasePart, outcomes: list[Outcome]) -> None:
        if not outcomes:
            return
        self._capacity.observe(part, outcomes)
        self.reports.setdefault(part.key, []).extend(outcomes)
        if not self._timer.is_hurried:
            left = sum(len(other.pending) for other in self.supervisor.parts() if other.key.step_id == part.key.step_id)
            soon = left > 0 and self._capacity.is_brief(part.assignment.plan)
            self._timer.on_results(stocked=self._capacity.is_stocked(part, left), siblings_soon=soon)

    def _tick(self) -> None:
        began = monotonic_us()
        tick = self._engine.tick(self.reports, self._timer.wait_for)
        tick.again |= sum(len(claim.branches) for claim in tick.claims) >= MOST_CLAIMED
        self.reports = tick.unrecorded
        self.supervisor.gained_room, self._idle = False, not tick.claims
        self._timer.after(tick, began, self._poll_us())
        self.supervisor.apply(tick.views, self._identity.id)
        self.supervisor.place(tick.claims, self._capacity.costs)
        self.supervisor.send()
        for setback in tick.setbacks:
            if setback.step.unimportable_us is not None and not setback.final:
                self._capacity.shun(setback.step.plan)
        self.log.write(tick)
        self._engine.cache.trim()

    def _poll_us(self) -> int:
        poll = to_us(self.session.poll_interval)
        return min(poll, _UNHEARD_POLL_US) if self._descriptor is None and conf.get().POLL_INTERVAL is None else poll

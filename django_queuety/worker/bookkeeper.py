"""The coordinator's dealings with the database, and when each is due."""

import selectors
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import Error

from django_queuety import blockers, conf, db, job_ids
from django_queuety.engine import gates, presence
from django_queuety.engine.messages import Outcome, Reports
from django_queuety.engine.tick import Engine
from django_queuety.units import SECOND, monotonic_us, to_us
from django_queuety.vocabulary import WORK_CHANNEL, WORK_STOPPED
from django_queuety.worker.capacity import MOST_CLAIMED, Capacity
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.heartbeat import Heartbeat
from django_queuety.worker.lease_part import LeasePart
from django_queuety.worker.log import TickLog
from django_queuety.worker.supervisor import Supervisor
from django_queuety.worker.tick_timer import TickTimer
from django_queuety.worker.trouble import Trouble

_WATCH_US = SECOND // 4  # How often it asks whether its jobs are still wanted, notifications aside.
_UNHEARD_POLL_US = SECOND // 10  # Behind a pooler, where no notification arrives.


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
        self._heartbeat = Heartbeat(self.session, identity)
        self._trouble = Trouble(self._heartbeat.timeout_us)

        self._idle = False  # Its last tick found nothing to claim.
        self._connected = False
        self._has_mended_lines = False
        self._descriptor: int | None = None
        self._timer = TickTimer()
        self._watch_us = monotonic_us()  # When it next asks whether its jobs are still wanted.
        self._told = ("", "")  # The `_news` of its last heartbeat.

    def due_us(self) -> int:
        watch = self._watch_us if any(self.supervisor.parts()) else self._heartbeat.due_us
        return max(self._trouble.resume_us, min(self._timer.due_us, self._heartbeat.due_us, watch))

    def hurry(self) -> None:
        self._timer.hurry()
        self._heartbeat.due_us = monotonic_us()

    def work(self) -> None:
        """Do what is due. After a fault it keeps its results, and tries again later."""
        if monotonic_us() >= self._trouble.resume_us:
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
        except db.Busy as error:
            if self.session.single_writer:  # The job that holds the lock may be the one to stop.
                self.supervisor.revoke_expired()
            self._timer.on_busy()
            self._trouble.on_busy(error)
        except Error as error:
            (self._trouble.on_outage if self.session.is_outage(error) else self._trouble.on_error)(error)
            self.disconnect()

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
        if monotonic_us() >= self._heartbeat.due_us or self._news() != self._told:
            self._beat()
        if not self._has_mended_lines:
            gates.mend_lines(self.session)
            self._has_mended_lines = True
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

    def _news(self) -> tuple[str, str]:
        """What is worth a heartbeat as soon as it changes: why the worker cannot record, and who blocks it."""
        return self._trouble.reason or self._engine.faults.trouble, blockers.dump(self.supervisor.blockers())

    def _beat(self) -> None:
        pending = [(part.key, part.pending) for part in self.supervisor.parts()]
        running, news = sum(len(indexes) for _, indexes in pending), self._news()
        pending += [(key, {outcome.index for outcome in outcomes}) for key, outcomes in self.reports.items()]
        jobs = (job_ids.first_of(key.step_id) + index for key, indexes in pending for index in indexes)
        condition = presence.Condition(running, self.stopping, *news)
        if strays := self._heartbeat.beat(condition, {key for key, _ in pending}, jobs):
            self.reports |= strays
            self._timer.hurry()
        self._told = news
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
        self._trouble.on_tick()
        tick.again |= sum(len(lease.branches) for lease in tick.leases) >= MOST_CLAIMED
        self.reports = tick.unrecorded
        self.supervisor.gained_room, self._idle = False, not tick.leases
        self._timer.after(tick, began, self._poll_us())
        self.supervisor.apply(tick.views, self._identity.id)
        self.supervisor.place(tick.leases, self._capacity.costs)
        self.supervisor.send()
        for setback in tick.setbacks:
            if setback.step.unimportable_us is not None and not setback.final:
                self._capacity.shun(setback.step.plan)
        self.log.write(tick)
        self._engine.cache.trim()

    def _poll_us(self) -> int:
        poll = to_us(self.session.poll_interval)
        return min(poll, _UNHEARD_POLL_US) if self._descriptor is None and conf.get().POLL_INTERVAL is None else poll

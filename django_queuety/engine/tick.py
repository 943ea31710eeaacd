"""A worker's one transaction: record what has ended, move runs on, and claim more.

Its number of statements does not depend on how many runs or jobs it handles.
"""

from django.db import Error

from django_queuety.db import Session
from django_queuety.engine import inbox, orders
from django_queuety.engine.advance import advance
from django_queuety.engine.agenda import Agenda, StepFault, Tick
from django_queuety.engine.claim import Claimant, Demand
from django_queuety.engine.faults import Faults
from django_queuety.engine.gates import Gates
from django_queuety.engine.messages import Reports, StepView
from django_queuety.engine.record import record
from django_queuety.engine.schedule import finish
from django_queuety.engine.stop import keep_late_outcomes
from django_queuety.engine.survey import Survey, Surveyor, Wanted
from django_queuety.engine.suspects import Suspects
from django_queuety.store.cache import ContentsCache
from django_queuety.store.changes import Changes
from django_queuety.store.tables import STEPS, STEPS_WITH_RUNS
from django_queuety.vocabulary import BULK_LINES

_MAIL_RETRY_US = 20_000

_WAIT = f"SELECT 1 FROM {STEPS_WITH_RUNS} WHERE s.id = :step FOR NO KEY UPDATE OF w, s"
_EXISTING = f"SELECT s.id FROM {STEPS_WITH_RUNS} WHERE s.id IN :ids"


class Engine:
    def __init__(self, session: Session, worker: int, demand: Demand) -> None:
        self.session = session
        self.worker = worker
        self.demand = demand
        self.cache = ContentsCache()
        self.faults = Faults()
        self.suspects = Suspects()
        self._claimant = Claimant(demand)
        self._surveyor = Surveyor()

    def tick(self, reports: Reports, wait_for: int | None = None) -> Tick:
        """One transaction. It raises only for a database error that would stop any other transaction too."""
        return self.faults.contain(self._transact, Agenda(reports, wait_for))

    def _transact(self, agenda: Agenda) -> Tick:
        session, wanted = self.session, self._wanted(agenda)
        if session.single_writer and not wanted.named:
            # Look before taking the only write lock, so that an idle worker never holds it.
            found = self._surveyor.survey(session, wanted)
            if not (found.rows or found.is_gate_due or found.has_mail):
                return Tick(wake_in_us=_time_until(found.next_wake_us, found.now_us + session.skew_us))
        suspects, changes = self.suspects.without(agenda.reports), None
        try:
            with session.transaction():
                if agenda.wait_for is not None:
                    session.defer(_WAIT, step=agenda.wait_for)
                if wanted.named:
                    session.reserve_ids(STEPS, len(wanted.named))
                found = self._surveyor.survey(session, wanted)
                changes = Changes(session, found.now_us, worker=self.worker, cache=self.cache)
                tick = self._work(changes, agenda, found, suspects)
        except Exception as error:
            stored = {step.id: step.workflow_id for step in changes.steps.values() if step.saved} if changes else {}
            if not stored or (isinstance(error, Error) and not session.is_refusal(error)):
                raise
            raise StepFault(stored) from error
        self.suspects = suspects
        return tick

    def _wanted(self, agenda: Agenda) -> Wanted:
        if agenda.only is not None:
            return Wanted(agenda.only, due=False, pools={})
        demand, reported = self.demand, {key.step_id for key in agenda.reports}
        return Wanted(reported, True, demand.step_limits(), demand.queues, demand.shunned(), agenda.avoided)

    def _work(self, changes: Changes, agenda: Agenda, found: Survey, suspects: Suspects) -> Tick:
        for step in changes.take(found.rows):
            step.obstacle = step.obstacle or agenda.obstacle
            if agenda.only is not None and not agenda.record_only:
                step.gate = step.not_before_us = None  # The fault may lie in its claim, so it goes to its gate again.
        tick, gates = self._missed(changes, agenda, found), Gates(changes)
        entries = (
            inbox.collect(changes, agenda.avoided, agenda.only) if found.has_mail and not agenda.record_only else []
        )
        tick.setbacks = record(changes, agenda.reports)
        if not agenda.record_only:
            tick.setbacks += inbox.act_on(changes, entries) if entries else []
            tick.setbacks += advance(changes)
            orders.answer(changes)
            if found.is_gate_due:
                gates.call_lines(agenda.avoided)
            tick.leases = self._claimant.claim(changes, gates, suspects)
        else:
            keep_late_outcomes(changes, list(changes.steps.values()))
        finish(changes)
        changes.write()
        gate_wake = gates.write()

        steps = changes.steps.values()
        if changes.children_started:
            self._surveyor.expect(BULK_LINES.values())
        tick.again = changes.again or bool(entries) or _has_left_work(changes, found, tick)
        # Whoever has the runs that the mail is for may not know of it.
        mail_wake = changes.now + _MAIL_RETRY_US if found.has_mail and not entries else None
        wakes = [
            wake
            for wake in (found.next_wake_us, gate_wake, mail_wake, *(step.wake_us for step in steps))
            if wake is not None
        ]
        tick.wake_in_us = _time_until(min(wakes, default=None), changes.now)
        tick.views = {step.id: StepView.of(step, step.live_leases) for step in steps}
        tick.ended_runs = changes.ended_runs
        return tick

    def _missed(self, changes: Changes, agenda: Agenda, found: Survey) -> Tick:
        """Start the tick's account with the steps that it wanted and does not hold."""
        tick = Tick()
        if missed := list({key.step_id for key in agenda.reports} - changes.steps.keys()):
            # The results of a deleted run have nowhere to go.
            existing = {step_id for (step_id,) in self.session.query(_EXISTING, ids=missed)}
            tick.unrecorded = {key: outcomes for key, outcomes in agenda.reports.items() if key.step_id in existing}
        wanted = [key.step_id for key in tick.unrecorded] + found.firsts
        tick.contended = next((one for one in wanted if one not in changes.steps and one not in changes.put_off), None)
        return tick


def _has_left_work(changes: Changes, found: Survey, tick: Tick) -> bool:
    """Whether a limit cut the tick short, so that another would find more. One that changed nothing would not."""
    if found.has_more_due or (changes.put_off and (found.has_due or tick.unrecorded)):
        return True
    line_has_moved = bool(tick.leases) or any(step.was_ready and not step.ready for step in changes.steps.values())
    return line_has_moved and (found.full_pools or bool(changes.put_off))


def _time_until(moment_us: int | None, now_us: int) -> int | None:
    return None if moment_us is None else moment_us - now_us

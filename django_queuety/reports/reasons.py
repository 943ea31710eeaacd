"""Why work is waiting, in one sentence. It quotes no state, item or error, so anyone may read it."""

from dataclasses import dataclass, replace

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_queuety import conf
from django_queuety.definition.plan import StepPlan
from django_queuety.leases import Leases
from django_queuety.models import Step, Workflow
from django_queuety.reports import wording
from django_queuety.reports.branches import is_undo, is_wait
from django_queuety.reports.waits import awaited, has_begun
from django_queuety.reports.workers import Fleet, describe_blocker
from django_queuety.units import SECOND, to_us
from django_queuety.vocabulary import Hold, Pool, StepStatus, Wait

_NOTICE_US = 2 * SECOND  # A shorter wait is a worker's ordinary delay.


@dataclass(frozen=True)
class Reason:
    code: str  # Stable, for programs.
    sentence: str
    progressing: bool = False  # It runs as fast as its own limit, or its children, allow.

    @property
    def needs_operator(self) -> bool:
        return self.code in ("no_worker", "worker_trouble", "unimportable", "blocked")

    def __str__(self) -> str:
        return self.sentence


def why_waiting(run: Workflow, step: Step, fleet: Fleet) -> Reason | None:
    """What holds back the run's current step, or its `on_failure` job. None if nothing does. It makes no query.

    The engine has stored the step's own reason in `waits_for`. This adds what only the workers' rows can tell.
    """
    if step.status != StepStatus.RUNNING:
        return None
    if step.waits_for == Wait.PAUSED:
        return _paused(run, step, fleet.now_us)
    if step.waits_for == Wait.CLEANUP:
        return Reason("cleanup", _("The retry starts once the on_failure handler has finished."))
    if (start := step.started_us or 0) > fleet.now_us:
        when = wording.ahead(start, fleet.now_us)
        return Reason("delayed", _("It was dispatched with a delay, and starts at %s.") % when)
    if step.waits_for == Wait.KEY and not (is_wait(step) and has_begun(step, fleet.now_us)):
        sentence = _("It starts once no earlier run with the same unique_key is being undone.")
        return _needing_any_worker(Reason("key", sentence), fleet, is_due=True)
    if step.is_parked:
        return _parked(step, run.plan_of(step), fleet)
    return _lacks_worker(step, fleet) or _limit(step, run.plan_of(step), fleet.now_us)


def _paused(run: Workflow, step: Step, now: int) -> Reason:
    if run.hold == Hold.PARENT:
        sentence = _("It is held until its parent, run %s, is resumed or retried.") % run.parent_id
    elif run.hold == Hold.BOTH:
        sentence = (
            _("The run is paused, and also held until its parent, run %s, is resumed or retried.") % run.parent_id
        )
    else:
        sentence = _("The run is paused: no job starts until it is resumed.")
    if has_begun(step, now) and (wait := awaited(step, run.plan_of(step), now)):
        sentence = f"{sentence} {wait.describe(now)}"
    return Reason("held" if run.hold == Hold.PARENT else "paused", sentence)


def _parked(step: Step, plan: StepPlan, fleet: Fleet) -> Reason | None:
    if wait := awaited(step, plan, fleet.now_us):
        reason = Reason(wait.what.value, wait.describe(fleet.now_us))
        if wait.is_open and wait.what is Wait.APPROVAL:  # A decision takes effect without a worker.
            return reason
        return _needing_any_worker(reason, fleet, is_due=not wait.is_open)
    if not plan.has_children:
        return None
    left = step.running + step.waiting
    if is_undo(step):
        sentence = ngettext("It waits for %s child run to be undone.", "It waits for %s child runs to be undone.", left)
    else:
        sentence = ngettext("It waits for %s child run.", "It waits for %s child runs.", left)
    sentence %= wording.number(left)
    if step.waiting and step.running == plan.options.concurrency:
        sentence += " " + _("At its limit of concurrency=%s, the next starts when one ends.") % step.running
    return _needing_any_worker(Reason("children", sentence, progressing=True), fleet, is_due=True)


def _needing_any_worker(reason: Reason, fleet: Fleet, *, is_due: bool) -> Reason:
    """For a step that is on no queue, which any worker moves on. `is_due` if one would have work with it now."""
    if any(not worker.stopping for worker in fleet.workers):
        if is_due and all(worker.trouble for worker in fleet.workers):
            return _trouble()
        return reason
    sentence = f"{reason} {_('No worker is running: it needs one, on any queue, to go on.')}"
    return Reason("no_worker", sentence) if is_due else replace(reason, sentence=sentence)


def _trouble() -> Reason:
    return Reason("worker_trouble", _("Its worker cannot record results. The worker's page says why."))


def _lacks_worker(step: Step, fleet: Fleet) -> Reason | None:
    owners = set(Leases(step.leases).owners().values())
    holders = [worker for worker in fleet.workers if worker.pk in owners]
    serving = fleet.workers if step.pool == Pool.SIGNAL else fleet.serving(step.queue)
    if not serving and (step.waiting or not holders):
        return Reason("no_worker", _("No worker is serving the queue “%s”.") % step.queue)
    if owners and not holders:
        return Reason("worker_lost", _("The worker that held its jobs has gone silent, and another will take them."))
    if any(worker.trouble for worker in holders) or (step.ready and all(worker.trouble for worker in serving)):
        return _trouble()
    for worker in holders:
        for blocker in worker.blockers:
            if blocker.step_id == step.pk:
                return Reason("blocked", describe_blocker(blocker))
    if step.unimportable_us is not None:
        end = step.unimportable_us + to_us(conf.get().IMPORT_GRACE)
        sentence = _("No worker has been able to import %(path)s; its jobs fail at %(when)s, after IMPORT_GRACE.")
        return Reason("unimportable", sentence % {"path": step.handler, "when": wording.ahead(end, fleet.now_us)})
    return None


def _limit(step: Step, plan: StepPlan, now: int) -> Reason | None:
    if step.waits_for == Wait.BACKOFF and (due := step.retry_us or 0) > now:
        sentence = ngettext(
            "%(count)s job is backing off until %(when)s.",
            "%(count)s jobs are backing off, the first until %(when)s.",
            step.waiting,
        )
        return Reason("backoff", sentence % {"count": wording.number(step.waiting), "when": wording.ahead(due, now)})
    if step.waits_for == Wait.CONCURRENCY:
        sentence = _("It is at its limit of concurrency=%s: the next branch starts when one ends.")
        return Reason("concurrency", sentence % plan.options.concurrency, progressing=True)
    if step.waits_for == Wait.TURN:
        return _turn(step, plan, now)
    if step.waiting and not step.running and max(step.served_us, step.retry_us or 0) < now - _NOTICE_US:
        return Reason("busy", _("Every worker on the queue “%s” is busy with other jobs.") % step.queue)
    return None


def _turn(step: Step, plan: StepPlan, now: int) -> Reason:
    """The time is the gate's next turn when the step joined its line. Others in the line may go first."""
    turn, rate = step.not_before_us or now, plan.options.rate_limit
    values = {"key": plan.rate_key or "", "rate": rate or "", "when": wording.ahead(turn, now)}
    if rate and turn > now + _NOTICE_US:
        sentence = _("It waits for its turn under rate_limit=%(rate)s on “%(key)s”, which is not before %(when)s.")
        return Reason("rate_limit", sentence % values)
    if rate:
        return Reason("rate_limit", _("It is paced by rate_limit=%(rate)s on “%(key)s”.") % values, progressing=True)
    if turn > now:
        return Reason("rate_key", _("RetryAfter has put the rate_key “%(key)s” on hold until %(when)s.") % values)
    return Reason("rate_key", _("RetryAfter has put the rate_key “%(key)s” on hold.") % values)

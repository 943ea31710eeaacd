"""Why work is waiting, in one sentence. It quotes no state, item or error, so anyone may read it."""

from dataclasses import dataclass

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_queuety import conf
from django_queuety.definition import DELIVERY, StepPlan
from django_queuety.leases import Leases
from django_queuety.models import Step, Workflow
from django_queuety.reports import wording
from django_queuety.reports.workers import Fleet
from django_queuety.units import SECOND, to_us
from django_queuety.vocabulary import ASIDES, RunStatus, StepKind, StepStatus

_NOTICE_US = 2 * SECOND  # A shorter wait is a worker's ordinary delay.


@dataclass(frozen=True)
class Reason:
    code: str  # Stable, for programs.
    sentence: str
    progressing: bool = False  # It runs as fast as its own limit allows.

    @property
    def needs_operator(self) -> bool:
        return self.code in ("no_worker", "unimportable")

    def __str__(self) -> str:
        return self.sentence


def plan_of(run: Workflow, step: Step) -> StepPlan:
    return DELIVERY if step.kind == StepKind.SIGNAL else run.plan.step(step.position, step.kind)


def why_waiting(run: Workflow, step: Step, fleet: Fleet) -> Reason | None:
    """What holds back the run's current step, or its `on_failure` job. None if nothing does. It makes no query."""
    if step.status != StepStatus.RUNNING:
        return None
    if step.kind not in ASIDES:
        if run.status == RunStatus.PAUSED:
            return Reason("paused", _("The run is paused: no job starts until it is resumed."))
        if run.cleanup:
            return Reason("cleanup", _("The retry starts once the on_failure handler has finished."))
    if step.started_us and step.started_us > fleet.now_us:
        when = wording.ahead(step.started_us, fleet.now_us)
        return Reason("delayed", _("It was dispatched with a delay, and starts at %s.") % when)
    return _lacks_worker(step, fleet) or _limit(step, plan_of(run, step), fleet.now_us)


def _lacks_worker(step: Step, fleet: Fleet) -> Reason | None:
    owners, live = set(Leases(step.leases).owners().values()), {worker.pk for worker in fleet.workers}
    serving = fleet.workers if step.kind == StepKind.SIGNAL else fleet.serving(step.queue)
    if not serving and (step.waiting or not owners & live):
        return Reason("no_worker", _("No worker is serving the queue “%s”.") % step.queue)
    if owners and not owners & live:
        return Reason("worker_lost", _("The worker that held its jobs has gone silent, and another will take them."))
    if step.unimportable_us is not None:
        end = step.unimportable_us + to_us(conf.get().IMPORT_GRACE)
        sentence = _("No worker has been able to import %(path)s; its jobs fail at %(when)s, after IMPORT_GRACE.")
        return Reason("unimportable", sentence % {"path": step.handler, "when": wording.ahead(end, fleet.now_us)})
    return None


def _limit(step: Step, plan: StepPlan, now: int) -> Reason | None:
    if not step.waiting:
        return None
    options, turn = plan.options, step.not_before_us or 0
    if step.next_index == step.total and step.retry_us and step.retry_us > max(now, turn):
        sentence = ngettext(
            "%(count)s job is backing off until %(when)s.",
            "%(count)s jobs are backing off, the first until %(when)s.",
            step.waiting,
        )
        values = {"count": wording.number(step.waiting), "when": wording.ahead(step.retry_us, now)}
        return Reason("backoff", sentence % values)
    if options.concurrency and step.running >= options.concurrency:
        sentence = _("It is at its limit of concurrency=%s: the next branch starts when one ends.")
        return Reason("concurrency", sentence % options.concurrency, progressing=True)
    values = {"key": plan.rate_key or "", "rate": options.rate_limit or "", "when": wording.ahead(turn, now)}
    if options.rate_limit and turn > now + _NOTICE_US:
        return Reason("rate_limit", _("Its next turn under rate_limit=%(rate)s on “%(key)s” is at %(when)s.") % values)
    if options.rate_limit and turn > now - _NOTICE_US:
        sentence = _("It is paced by rate_limit=%(rate)s on “%(key)s”.")
        return Reason("rate_limit", sentence % values, progressing=True)
    if plan.rate_key and turn > now:
        return Reason("rate_key", _("RetryAfter has put the rate_key “%(key)s” on hold until %(when)s.") % values)
    if not step.running and max(step.served_us, turn, step.retry_us or 0) < now - _NOTICE_US:
        return Reason("busy", _("Every worker on the queue “%s” is busy with other jobs.") % step.queue)
    return None

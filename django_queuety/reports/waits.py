"""What a step that waits is waiting for, and until when."""

from dataclasses import dataclass

from django.db.models import Count
from django.utils.translation import gettext as _

from django_queuety.definition.plan import StepPlan
from django_queuety.models import Step, Workflow
from django_queuety.models.inbox import Event
from django_queuety.reports import wording
from django_queuety.units import to_us
from django_queuety.vocabulary import StepStatus, Wait


@dataclass(frozen=True)
class Awaited:
    """It holds nothing but what the definition says, and a time."""

    what: Wait
    step: Step
    plan: StepPlan
    event: str | None
    until_us: int | None  # When a sleep ends or a timeout comes, if that is known.
    is_open: bool  # It has begun and has not run out, so it can be woken or decided.

    @property
    def prompt(self) -> str:
        return str(self.plan.settings.get("prompt", ""))

    @property
    def show(self) -> list[str]:
        return list(self.plan.settings.get("show", ()))

    @property
    def permission(self) -> str | None:
        return self.plan.settings.get("permission")

    def describe(self, now_us: int) -> str:
        if self.what is Wait.SLEEP:
            return self._describe_sleep(now_us)
        if self.what is Wait.APPROVAL:
            sentence = _("It waits for a person to approve or reject “%s”.") % self.step.name
        else:
            sentence = _("It waits for the event “%s”.") % (self.event or self.step.name)
        return f"{sentence} {self.describe_timeout(now_us)}"

    def describe_timeout(self, now_us: int) -> str:
        if self.until_us is None:
            return _("It has no timeout.")
        if self.until_us <= now_us:
            return _("Its time ran out at %s.") % wording.moment(self.until_us, now_us)
        values = {"when": wording.ahead(self.until_us, now_us), "target": self.plan.settings.get("on_timeout")}
        if values["target"] is None:
            return _("At %(when)s it times out, and the run fails.") % values
        return _("At %(when)s it times out, and the run goes to “%(target)s”.") % values

    def _describe_sleep(self, now_us: int) -> str:
        if self.until_us is None:
            return _("It sleeps until the time in the state's “%s”.") % str(self.plan.settings["until_key"])
        if self.until_us <= now_us:
            return _("Its sleep ended at %s.") % wording.moment(self.until_us, now_us)
        return _("It sleeps until %s.") % wording.ahead(self.until_us, now_us)


def has_begun(step: Step, now_us: int) -> bool:
    """Whether a wait has begun, or would as soon as someone acted on it. `approvals.is_open` has this as a filter."""
    # A worker that finds an earlier run with the key still being undone moves `served_us` on.
    is_behind_key = step.waits_for == Wait.KEY and step.served_us != step.started_us
    is_held = is_behind_key or step.waits_for == Wait.CLEANUP or (step.started_us or 0) > now_us
    return bool(step.running or (step.total and not is_held))


def awaited(step: Step, plan: StepPlan, now_us: int) -> Awaited | None:
    """None unless the step is a wait that has not ended. It makes no query."""
    kind = plan.kind
    if not kind.waits_for or step.status != StepStatus.RUNNING or plan.unreadable:
        return None
    if not has_begun(step, now_us):
        return Awaited(kind.waits_for, step, plan, kind.event_name(plan), None, is_open=False)
    until = step.deadline_us
    # The engine stores the time when a worker first sees the step, and counts it from when the run got there.
    if not step.running and (span := plan.settings.get("timeout") or plan.settings.get("duration")) is not None:
        until = step.served_us + to_us(span)
    return Awaited(kind.waits_for, step, plan, kind.event_name(plan), until, is_open=until is None or until > now_us)


def unread_events(run: Workflow) -> dict[str, int]:
    """By name, how many events are stored for the run that no step has taken."""
    unread = Event.objects.filter(workflow=run, read_by=None)
    return dict(unread.order_by("name").values_list("name").annotate(Count("pk")))

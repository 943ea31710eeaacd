"""`wait_for_event`: a wait for `send_event`, whose payload goes to the state."""

from django.utils.translation import gettext_lazy as _

from django_queuety.definition.plan import StepPlan
from django_queuety.kinds.base import register
from django_queuety.kinds.waiting import Waiting
from django_queuety.vocabulary import Wait


class Event(Waiting):
    name = "event"
    label = _("event")
    waits_for = Wait.EVENT

    def event_name(self, plan: StepPlan) -> str:
        return str(plan.settings["event"])

    def missing(self, plan: StepPlan) -> str:
        return f"The event {self.event_name(plan)!r} was not sent"


EVENT = register(Event())

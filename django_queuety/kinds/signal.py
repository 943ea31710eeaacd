"""A signal's delivery: one job for each receiver, so that none waits for another."""

import json
from typing import TYPE_CHECKING, Any

from django.utils.translation import gettext_lazy as _

from django_queuety import codec
from django_queuety.definition.options import Options
from django_queuety.definition.plan import HandlerPlan, Plan, StepPlan
from django_queuety.kinds.base import Kind, Output, Role, register
from django_queuety.vocabulary import Pool

if TYPE_CHECKING:
    from django_queuety.runner.work import Work
    from django_queuety.store.rows import LockedStep


class Signal(Kind):
    name = "signal"
    label = _("signal")
    role = Role.ASIDE
    output = Output.NOTHING
    has_items = True
    pool = Pool.SIGNAL
    is_internal = True

    def argument_for(self, receivers: list[str], details: dict[str, object]) -> str:
        return json.dumps({"receivers": receivers, **details})

    def find_plan(self, plan: Plan, position: int) -> StepPlan:
        return DELIVERY

    def items(self, step: "LockedStep", first: int, stop: int) -> list[str]:
        return [codec.encode(name) for name in json.loads(step.argument)["receivers"][first:stop]]

    def arguments(self, work: "Work", index: int, item: str) -> tuple[Any, ...]:
        return work.assignment, index


SIGNAL = register(Signal())
# A receiver's own errors are only logged. These attempts are for reading the run.
DELIVERY = StepPlan(SIGNAL.name, SIGNAL, (HandlerPlan("", False, Options(max_attempts=10, fail_fast=False)),))

"""A fan-out's reducer: one job that is given the aggregate, and whose dict is merged into the state."""

from typing import TYPE_CHECKING, Any

from django.utils.translation import gettext_lazy as _

from django_queuety.definition.handlers import Signature
from django_queuety.definition.plan import Plan, StepPlan
from django_queuety.kinds.base import Kind, Role, register

if TYPE_CHECKING:
    from django_queuety.models import Step
    from django_queuety.runner.work import Work
    from django_queuety.store.rows import LockedStep


class Reducer(Kind):
    name = "reducer"
    label = _("reducer")
    role = Role.SEQUEL
    signature = Signature("reduce", ("state", "for_each"))

    def find_plan(self, plan: Plan, position: int) -> StepPlan | None:
        fan_out = super().find_plan(plan, position)
        return None if fan_out is None else fan_out.reducer

    def arguments(self, work: "Work", index: int, item: str) -> tuple[Any, ...]:
        state = work.own_state()
        return state, state[work.assignment.plan.result_key]

    def subject(self, step: "LockedStep") -> str:
        return f"The reducer of step {step.name!r}"

    def title(self, step: "Step") -> str:
        return _("%s (reducer)") % step.name

    def describe_retry(self, step: "Step", keeps: str) -> str:
        return _("runs only the reducer of “%(step)s”, %(keeps)s") % {"step": step.name, "keeps": keeps}


REDUCER = register(Reducer())

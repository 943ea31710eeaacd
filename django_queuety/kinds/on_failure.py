"""`on_failure`: one job that runs each time the run fails, once none of the failed step's branches is running."""

import json
from typing import TYPE_CHECKING, Any

from django_queuety.definition.handlers import Signature
from django_queuety.definition.plan import Plan, StepPlan
from django_queuety.kinds.base import Kind, Output, Role, register
from django_queuety.vocabulary import Cleanup

if TYPE_CHECKING:
    from django_queuety.runner.work import Work
    from django_queuety.store.rows import LockedStep


class OnFailure(Kind):
    name = "on_failure"
    role = Role.ASIDE
    signature = Signature("handle", ("state", "error"))
    output = Output.NOTHING

    def argument_for(self, failed: "LockedStep", error: str) -> str:
        return json.dumps({"error": error, "number": failed.number})

    def find_plan(self, plan: Plan, position: int) -> StepPlan | None:
        return plan.on_failure

    def arguments(self, work: "Work", index: int, item: str) -> tuple[Any, ...]:
        failure = json.loads(work.assignment.argument)
        return work.own_state(unsettled=failure["number"]), failure["error"]

    def on_end(self, step: "LockedStep") -> None:
        step.run.cleanup = Cleanup.NONE.value


ON_FAILURE = register(OnFailure())

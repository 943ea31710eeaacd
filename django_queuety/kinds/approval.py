"""`wait_for_approval`: a wait for a person's decision, which goes to the state."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from django_queuety import codec
from django_queuety.codec import Entries
from django_queuety.definition.plan import StepPlan
from django_queuety.kinds.base import Outcomes, Settlement, register
from django_queuety.kinds.waiting import Waiting
from django_queuety.vocabulary import Wait

if TYPE_CHECKING:
    from django_queuety.store.rows import LockedStep


class Decision(NamedTuple):
    approved: bool
    by: str | None
    comment: str


class Approval(Waiting):
    name = "approval"
    label = _("approval")
    waits_for = Wait.APPROVAL

    def jumps(self, plan: StepPlan) -> dict[str, str | None]:
        return super().jumps(plan) | {"on_reject": plan.settings["on_reject"]}

    def missing(self, plan: StepPlan) -> str:
        return "Nobody approved or rejected it"

    def handled_by(self, plan: StepPlan) -> str:
        """Its own permission, if it has one. With that in the row, an index finds what a user may decide."""
        return plan.settings["permission"] or ""

    def output_of(self, plan: StepPlan, decision: Decision) -> Entries:
        result = codec.encode(decision._asdict() | {"at": timezone.now()}, "the decision")
        return self.output_for(plan, result, None if decision.approved else plan.settings["on_reject"])

    def settle(self, step: "LockedStep", outcomes: Outcomes) -> Settlement:
        """A rejection that has no step to jump to cancels the run."""
        settlement = super().settle(step, outcomes)
        result = codec.decode(settlement.update[codec.encode(step.plan.result_key)])
        return replace(settlement, cancels=settlement.next_step is None and not result["approved"])

    def has_cancelled(self, step: "LockedStep") -> bool:
        """Whether a rejection at this step, on which a cancelled run has ended, is what cancelled it."""
        if step.plan.kind is not self or not step.succeeded or step.plan.settings["on_reject"] is not None:
            return False
        result = codec.decode(step.run.contents.state.get(codec.encode(step.plan.result_key), "null"))
        return isinstance(result, dict) and result.get("approved") is False


APPROVAL = register(Approval())

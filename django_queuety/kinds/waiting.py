"""What the kinds that wait have in common. Such a step has one parked branch, which no handler runs."""

from typing import TYPE_CHECKING

from django.utils.translation import gettext as _

from django_queuety import codec
from django_queuety.codec import Entries
from django_queuety.definition.plan import NEXT_STEP, StepPlan
from django_queuety.kinds.base import Kind
from django_queuety.units import to_us

if TYPE_CHECKING:
    from django_queuety.models import Step
    from django_queuety.store.rows import LockedStep


class TimedOut(Exception):
    """The wait fails as `WaitTimeout`, with this text."""


class Waiting(Kind):
    """The defaults are those of a wait with the settings `result_key`, `timeout` and `on_timeout`."""

    options = frozenset()

    def jumps(self, plan: StepPlan) -> dict[str, str | None]:
        return {"on_timeout": plan.settings.get("on_timeout")}

    def count_branches(self, plan: StepPlan, state: Entries) -> int:
        return 1

    def due_us(self, step: "LockedStep", since_us: int) -> int | None:
        """When the wait that began at `since_us` runs out, if it ever does."""
        timeout = step.plan.settings["timeout"]
        return None if timeout is None else since_us + to_us(timeout)

    def when_due(self, step: "LockedStep") -> Entries:
        """The branch's output once the wait has run out. It may raise `TimedOut` instead."""
        settings = step.plan.settings
        if settings["on_timeout"] is None:
            raise TimedOut(f"{self.missing(step.plan)} within {settings['timeout']:g} s.")
        return self.output_for(step.plan, "null", settings["on_timeout"])

    def missing(self, plan: StepPlan) -> str:
        """The start of the sentence that a timeout fails with."""
        return "Nothing came"

    def output_for(self, plan: StepPlan, result: str, jump: str | None = None) -> Entries:
        """`result` is a stored entry."""
        output = {codec.encode(plan.result_key): result}
        return output if jump is None else output | {codec.encode(NEXT_STEP): codec.encode(jump)}

    def describe_retry(self, step: "Step", keeps: str) -> str:
        return _("starts the wait of “%s” afresh, keeps the state") % step.name

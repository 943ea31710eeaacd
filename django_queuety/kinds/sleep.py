"""`sleep`: a wait for a length of time, or until a moment that the state holds."""

from datetime import datetime
from typing import TYPE_CHECKING

from django_queuety import codec
from django_queuety.codec import Entries
from django_queuety.definition.plan import StepPlan
from django_queuety.kinds.base import CannotOpen, register
from django_queuety.kinds.waiting import Waiting
from django_queuety.units import to_epoch_us, to_us
from django_queuety.vocabulary import Wait

if TYPE_CHECKING:
    from django_queuety.store.rows import LockedStep


class Sleep(Waiting):
    name = "sleep"
    waits_for = Wait.SLEEP

    def count_branches(self, plan: StepPlan, state: Entries) -> int:
        if plan.settings["until_key"] is not None:
            _until(plan, state)
        return 1

    def due_us(self, step: "LockedStep", since_us: int) -> int:
        if step.plan.settings["until_key"] is None:
            return since_us + to_us(step.plan.settings["duration"])
        return max(since_us, to_epoch_us(_until(step.plan, step.run.contents.state)))

    def when_due(self, step: "LockedStep") -> Entries:
        return {}


def _until(plan: StepPlan, state: Entries) -> datetime:
    key = plan.settings["until_key"]
    value = state.get(codec.encode(key))
    if value is None:
        raise CannotOpen(f"state[{key!r}] is missing.")
    if not value.startswith('{"$":"datetime"'):
        raise CannotOpen(f"state[{key!r}] must be a datetime, but is {codec.describe(value)}.")
    moment: datetime = codec.decode(value)
    return moment


SLEEP = register(Sleep())

"""Undo: one job for each branch of a visit that may have started. `engine.undo` decides when, and which."""

import json
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from django.utils.translation import gettext_lazy as _

from django_queuety import codec, job_ids
from django_queuety.definition.handlers import Signature
from django_queuety.definition.options import STEP_OPTIONS
from django_queuety.definition.plan import NEXT_STEP, Plan, StepPlan
from django_queuety.kinds.base import Kind, Output, Role, register
from django_queuety.leases import to_bounds, to_ranges

if TYPE_CHECKING:
    from django_queuety.engine.messages import Assignment
    from django_queuety.models import Step
    from django_queuety.runner.work import Work
    from django_queuety.store.rows import LockedStep


class Target(NamedTuple):
    """What an undo step undoes. It is the step's `argument`, and each of its items is one of these indexes."""

    step_id: int
    number: int
    bounds: list[int]

    @classmethod
    def of(cls, visit: "LockedStep", indexes: list[int]) -> "Target":
        return cls(visit.id, visit.number, to_bounds(set(indexes)))

    @classmethod
    def load(cls, argument: str) -> "Target":
        return cls(**json.loads(argument))

    def dump(self) -> str:
        return json.dumps(self._asdict())

    def job_id(self, item: str) -> int:
        return job_ids.first_of(self.step_id) + int(item)


class Undo(Kind):
    """It undoes a step of one branch."""

    name = "undo"
    label = _("undo")
    role = Role.ASIDE
    signature = Signature("undo", ("state", "output"))
    output = Output.NOTHING
    undoes = True
    reads_rows = True

    def find_plan(self, plan: Plan, position: int) -> StepPlan | None:
        visit = super().find_plan(plan, position)
        return None if visit is None else visit.undo

    def items(self, step: "LockedStep", first: int, stop: int) -> list[str]:
        indexes = chain.from_iterable(to_ranges(Target.load(step.argument).bounds))
        return list(map(str, islice(indexes, first, stop)))

    def arguments(self, work: "Work", index: int, item: str) -> tuple[Any, ...]:
        _item, stored = work.read_job(Target.load(work.assignment.argument).job_id(item))
        output = {codec.decode(key): codec.decode(text) for key, text in codec.split_state(stored or "").items()}
        output.pop(NEXT_STEP, None)
        return work.own_state(), output if stored else None

    def shown_index(self, index: int, item: str) -> int:
        return int(item)

    def undoes_key(self, assignment: "Assignment", item: str) -> str:
        return assignment.key_of(Target.load(assignment.argument).number, int(item))

    def on_end(self, step: "LockedStep") -> None:
        if step.settled:
            step.undo_mark = None

    def subject(self, step: "LockedStep") -> str:
        return f"The undo of step {step.name!r}"

    def title(self, step: "Step") -> str:
        return _("%s (undo)") % step.name


class UndoEach(Undo):
    """It undoes the branches of a fan-out, side by side."""

    name = "undo_each"
    options = STEP_OPTIONS | {"concurrency"}
    signature = Signature("undo_item", ("state", "item", "index", "output"))
    fans_out = True
    has_items = True

    def arguments(self, work: "Work", index: int, item: str) -> tuple[Any, ...]:
        stored_item, output = work.read_job(Target.load(work.assignment.argument).job_id(item))
        return work.shared_state, codec.decode(stored_item), int(item), None if output is None else codec.decode(output)


UNDO, UNDO_EACH = register(Undo()), register(UndoEach())


def undo_kind(kind: Kind) -> Undo:
    """The kind of the steps that undo a step of this kind."""
    return UNDO_EACH if kind.fans_out else UNDO

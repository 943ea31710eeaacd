"""A branch that is a child run: what it starts with, and what it gives back.

This is no kind of its own. `then`, `parallel` and `for_each` each take workflows in place of handlers.
"""

from typing import TYPE_CHECKING

from django_queuety import codec
from django_queuety.codec import Entries, aggregates
from django_queuety.definition.plan import ChildPlan, Plan, StepPlan
from django_queuety.kinds.base import CannotOpen, Output

if TYPE_CHECKING:
    from django_queuety.store.rows import LockedStep

OWN_KEYS = ("item", "index")  # What the child of an item gets, besides its `input_keys`.


class MissingOutput(Exception):
    """The child's state lacks one of the step's `output_keys`."""


def check_inputs(plan: StepPlan, state: Entries) -> None:
    for key in plan.settings.get("input_keys") or ():
        if codec.encode(key) not in state:
            raise CannotOpen(f"state[{key!r}] is missing, and its input_keys name it.")


def child_plan(step: "LockedStep", index: int) -> ChildPlan:
    child = step.plan.handler(index).child
    assert child is not None
    return child


def inputs(step: "LockedStep") -> Entries:
    """What every child of the step gets of its parent's state."""
    state, keys = step.run.contents.state, step.plan.settings.get("input_keys")
    if keys is None and not step.plan.kind.has_items:
        return state
    return {key: state[key] for key in map(codec.encode, keys or ())}


def first_state(step: "LockedStep", index: int, item: str) -> Entries:
    own = {'"item"': codec.as_entry(item), '"index"': str(index)} if step.plan.kind.has_items else {}
    return own | inputs(step)


def output_of(step: "LockedStep", index: int, last_state: Entries) -> str:
    """The branch's stored output, given the state that its child completed with."""
    keys = step.plan.settings.get("output_keys")
    if keys is None:
        given = _changed_entries(step, index, last_state)
    else:
        for key in keys:
            if codec.encode(key) not in last_state:
                raise MissingOutput(f"The child's state has no {key!r}, which the step's output_keys name.")
        given = {key: last_state[key] for key in map(codec.encode, keys)}
    return codec.as_value(given) if step.plan.kind.output is Output.VALUE else codec.join_state(given)


def _result_keys(plan: Plan) -> set[str]:
    """Where a run's fan-outs put their aggregates, with those of the children that merge into its state."""
    keys = set()
    for step in plan.steps:
        if step.kind.aggregates:
            keys.add(codec.encode(step.result_key))
        elif step.kind.output is Output.UPDATE:
            keys.update(*(_result_keys(member.child.plan) for member in step.handlers if member.child))
    return keys


def _changed_entries(step: "LockedStep", index: int, last_state: Entries) -> Entries:
    [item] = step.items(index, index + 1)
    first = first_state(step, index, item)
    # A project's own dict can look like an aggregate, so a copy counts as one only under a fan-out's key.
    result_keys = _result_keys(child_plan(step, index).plan)
    return {
        key: value
        for key, value in last_state.items()
        if first.get(key) != value
        and not (aggregates.is_aggregate(value) if key in result_keys else aggregates.is_reference(value))
    }

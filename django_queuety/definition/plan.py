"""A run's definition with every option resolved. `django_queuety.plans` makes these from what is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django_queuety.definition.options import Options
from django_queuety.vocabulary import PARKED, ForEachMode, Pool

if TYPE_CHECKING:
    from django_queuety.kinds import Kind

NEXT_STEP = "_next_step"


@dataclass(frozen=True)
class ChildPlan:
    """A workflow that stands where a handler would."""

    name: str
    definition: str  # As its runs store it.
    plan: "Plan"


@dataclass(frozen=True)
class HandlerPlan:
    path: str  # A child workflow's name stands here. It is empty where the step has neither.
    is_async: bool
    options: Options
    child: ChildPlan | None = None


@dataclass(frozen=True)
class StepPlan:
    name: str
    kind: "Kind"
    handlers: tuple[HandlerPlan, ...]  # There is always at least one.
    # What the step's builder method stored for its kind, such as `items_key`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    reducer: "StepPlan | None" = None
    undo: "StepPlan | None" = None  # The plan of the steps that undo this one's branches.
    unreadable: str = ""  # If set, this only stands in for a plan that could not be read, and says why.

    @cached_property
    def mode(self) -> str:
        return str(self.settings.get("mode", ForEachMode.ALL))

    @cached_property
    def quorum(self) -> int | None:
        return self.settings.get("quorum")

    @cached_property
    def result_key(self) -> str:
        return str(self.settings.get("result_key", ""))

    @cached_property
    def options(self) -> Options:
        """For what concerns the whole step. The handlers of a `parallel` agree on those."""
        return self.handlers[0].options

    @cached_property
    def path(self) -> str:
        return self.handlers[0].path

    @cached_property
    def needed(self) -> int | None:
        """The successes that end a race. None for ALL, which is no race."""
        return None if self.mode == ForEachMode.ALL else self.quorum or 1

    def handler(self, index: int) -> HandlerPlan:
        return self.handlers[index if len(self.handlers) > 1 else 0]

    @cached_property
    def has_children(self) -> bool:
        """Whether its branches are child runs or, for an undo, the undoing of child runs."""
        return self.handlers[0].child is not None

    @cached_property
    def has_undo(self) -> bool:
        """Whether `undo` can take anything back. For children with no undo, it only waits for their handlers."""
        if self.has_children:
            return any(member.child and member.child.plan.has_undo for member in self.handlers)
        return self.undo is not None

    @cached_property
    def is_parked(self) -> bool:
        """Whether its branches wait for something other than a worker."""
        return self.kind.waits_for is not None or self.has_children

    @cached_property
    def pool(self) -> str:
        if self.is_parked:
            return PARKED
        is_async = all(handler.is_async for handler in self.handlers)
        return (self.kind.pool or (Pool.ASYNC if is_async else Pool.THREAD)).value

    @cached_property
    def atomic(self) -> bool:
        return any(handler.options.atomic for handler in self.handlers)

    @cached_property
    def may_prefetch(self) -> bool:
        """Whether claiming a job before there is a slot for it takes nothing from anyone."""
        return self.needed is None and self.options.concurrency is None and self.rate_key is None

    @cached_property
    def has_timeout(self) -> bool:
        return any(handler.options.timeout for handler in self.handlers)

    @cached_property
    def rate_key(self) -> str | None:
        return self.options.rate_key or (self.path if self.options.rate_limit else None)


@dataclass(frozen=True)
class Plan:
    steps: tuple[StepPlan, ...]
    on_failure: StepPlan | None
    undo_on_failure: bool = False
    is_awaited: bool = False  # It is a child in a tree with an undo, which must not overtake this run's handlers.
    unreadable: str = ""  # If set, it has no steps, and this says why.

    @cached_property
    def has_undo(self) -> bool:
        """Whether cancelling a run can have anything to undo, in it or in its children."""
        return any(step.has_undo for step in self.steps)

    @property
    def awaits_handlers(self) -> bool:
        """Whether a cancelled run keeps track of its handlers until they have stopped."""
        return self.has_undo or self.is_awaited

    @cached_property
    def has_children(self) -> bool:
        return any(step.has_children for step in self.steps)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {step.name: position for position, step in enumerate(self.steps)}

    @cached_property
    def names(self) -> str:
        """One on each line. A single string is quick to send to a child process, however long the workflow."""
        return "\n".join(self.positions)

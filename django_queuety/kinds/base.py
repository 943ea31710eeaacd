"""What a kind of step decides. The defaults are those of a step that runs one handler and merges what it returns.

A kind uses no database and keeps nothing between calls. The engine and the runner ask it, and act on the answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from django.utils.translation import gettext as _

from django_queuety import codec, completion, job_ids
from django_queuety.codec import Entries
from django_queuety.codec.aggregates import BranchFailure, BranchResult
from django_queuety.definition.handlers import Signature
from django_queuety.definition.options import STEP_OPTIONS
from django_queuety.definition.plan import NEXT_STEP, Plan, StepPlan
from django_queuety.signals import DurableSignal
from django_queuety.vocabulary import Pool, Wait

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

    from django_queuety.engine.messages import Assignment
    from django_queuety.models import Step
    from django_queuety.runner.work import Work
    from django_queuety.store.rows import LockedStep


class Role(Enum):
    """A step's place in its run."""

    VISIT = auto()  # A step of the definition. It is in `run.steps`, and a jump can go to it.
    SEQUEL = auto()  # It follows a visit, and the run waits for it.
    ASIDE = auto()  # It runs beside the run's current step, whatever the run's status, and never moves the run on.


class Output(Enum):
    """What is stored of the value that a handler returns."""

    UPDATE = auto()  # A dict, as the entries to merge into the state.
    VALUE = auto()  # Any storable value, as it is.
    NOTHING = auto()


class CannotOpen(Exception):
    """The step cannot start, so its run fails. The text follows "Step 'name' failed: "."""


class Outcomes(NamedTuple):
    """How a step's branches ended, in the order of their indexes."""

    results: Sequence[BranchResult]
    failures: Sequence[BranchFailure]


@dataclass(frozen=True)
class Settlement:
    """What follows from a step's success."""

    update: Entries = field(default_factory=dict)  # To merge into the state. `codec.encode_state` makes these.
    next_step: str | None = None  # The name of a step to jump to. Without one, the run goes on in order.
    signal: DurableSignal | None = None  # To send, with the step as its argument `step`.
    cancels: bool = False  # The run is cancelled, once the update has been merged.


class Kind:
    name: str  # Stored in rows and definitions, so it never changes. At most 16 characters.
    label: "StrOrPromise" = ""  # For people, if the name will not do.
    role = Role.VISIT
    options = STEP_OPTIONS  # The names of the options that it takes.

    signature = Signature("handle", ("state",))
    output = Output.UPDATE
    # Its branches run side by side. They share a read-only state, none can jump, and pages count them.
    fans_out = False
    aggregates = False  # Its result is an aggregate of its branches, which a run's state shows before it settles.
    has_items = False  # Each branch has an item that is worth showing.
    pool: Pool | None = None  # Without one, it depends on whether the handlers are async.
    # It is the app's own bookkeeping. It needs neither the state nor the definition, and a run's page leaves it out.
    is_internal = False
    waits_for: Wait | None = None  # If set, its branch is parked, and takes no slot: see `waiting.Waiting`.
    undoes = False  # Its branches take back those of a visit: see `undo.Target`.
    reads_rows = False  # `arguments` makes a query, so it is never called on an event loop.

    def __reduce__(self) -> tuple[Any, ...]:
        """A plan travels to a child process with the name of its kind."""
        return named, (self.name,)

    # Opening.

    def find_plan(self, plan: Plan, position: int) -> StepPlan | None:
        """The plan of a row of this kind. `position` is that of the visit which it is or follows."""
        return plan.steps[position] if position < len(plan.steps) else None

    def jumps(self, plan: StepPlan) -> dict[str, str | None]:
        """The steps that its settings name, each under the words for it. A name that no step has is refused."""
        return {}

    def count_branches(self, plan: StepPlan, state: Entries) -> int:
        """How many jobs the step has, or raise `CannotOpen`. With none, it settles at once."""
        return len(plan.handlers)

    def items(self, step: "LockedStep", first: int, stop: int) -> list[str]:
        """The stored item of each branch from `first` up to `stop`."""
        return ["null"] * (stop - first)

    def event_name(self, plan: StepPlan) -> str | None:
        """For a kind that waits: the event that ends the wait, if one does. Its payload becomes the result."""
        return None

    # Calling. This runs in the handler's process.

    def arguments(self, work: "Work", index: int, item: str) -> tuple[Any, ...]:
        """What one branch's handler is called with, in the order of `signature`."""
        return (work.shared_state if self.fans_out else work.own_state(),)

    def shown_index(self, index: int, item: str) -> int:
        """For `current_job.index`."""
        return index

    def undoes_key(self, assignment: "Assignment", item: str) -> str | None:
        """For `current_job.undoes_key`."""
        return None

    # Settling.

    def needs_outcomes(self, step: "LockedStep") -> bool:
        """Whether `settle` reads its outcomes. If not, it is given none."""
        return self.output is Output.UPDATE

    def settle(self, step: "LockedStep", outcomes: Outcomes) -> Settlement:
        """The step has succeeded."""
        update: Entries = {}
        for result in outcomes.results:
            update |= codec.split_state(result.output)
        jump = update.pop(_NEXT_STEP, None)
        return Settlement(update, None if jump is None else codec.decode(jump))

    def on_end(self, step: "LockedStep") -> None:
        """The step has succeeded or failed. This may change the step's row or its run's."""

    # Describing.

    def subject(self, step: "LockedStep") -> str:
        """The start of a run's error, which goes on with " failed: "."""
        return f"Step {step.name!r}"

    def explain(self, step: "LockedStep", first: BranchFailure | None) -> str:
        """Why the step has failed, given the first of its failed branches."""
        if first is None:
            return f"it needs {step.plan.needed:,} to succeed, but has {step.total:,} branches."
        cause = f"{first.error_type}: {first.message}" if first.message else first.error_type
        if not self.fans_out:
            return cause
        count = f"{step.failed:,} of {step.total:,} branches failed"
        if step.plan.quorum:
            count += f", so the quorum of {step.plan.quorum:,} cannot be reached"
        elif tolerated := completion.tolerated(step.plan.options.max_failures, step.total):
            count += f", and max_failures allows {tolerated:,}"
        return f"{count}. Branch {job_ids.index_of(first.job_id)}: {cause}"

    def handled_by(self, plan: StepPlan) -> str:
        """For `Step.handler`: the path of its first handler, or the name of its first child workflow."""
        return plan.path

    def title(self, step: "Step") -> str:
        """The step's name on a page. It must tell the row from others of the same visit."""
        return step.name

    def variant(self, step: "Step") -> str:
        """A word or two that pages put after the kind."""
        return ""

    def describe_retry(self, step: "Step", keeps: str) -> str:
        """What a retry does to a step that does not fan out. `keeps` counts the results of the step's visit."""
        return _("runs the step “%s” again, keeps the state that it started with") % step.name


class _Unknown(Kind):
    """It stands in for a name that no kind has, so that a damaged row can still be shown and failed."""

    name = ""

    def find_plan(self, plan: Plan, position: int) -> None:
        return None


_NEXT_STEP = f'"{NEXT_STEP}"'  # As it is stored.
UNKNOWN: Kind = _Unknown()
_registered: dict[str, Kind] = {}
K = TypeVar("K", bound=Kind)


def register(kind: K) -> K:
    if _registered.setdefault(kind.name, kind) is not kind:
        raise ValueError(f"There is already a kind of step named {kind.name!r}.")
    return kind


def named(name: str) -> Kind:
    return _registered.get(name, UNKNOWN)


def every() -> list[Kind]:
    return sorted(_registered.values(), key=lambda kind: (kind.role.value, kind.name))

"""What passes between the engine and whoever runs handlers."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from django_queuety.codec import Entries
from django_queuety.definition.plan import StepPlan
from django_queuety.leases import Leases
from django_queuety.vocabulary import StepStatus

if TYPE_CHECKING:
    from django_queuety.models import Step


class End(IntEnum):
    """How an attempt ended."""

    SUCCEEDED = 0
    FAILED = 1  # It costs an attempt.
    FATAL = 2  # It fails the job for good.
    DEFERRED = 3  # RetryAfter.
    RETURNED = 4  # It never started, or the worker stopped it. No cost and no trace.
    INTERRUPTED = 5  # The database let it down.
    UNIMPORTABLE = 6
    CRASHED = 7  # Its process died under it and perhaps under others.
    FROZEN = 8  # Its process stopped answering, and it is among the suspects.
    ABANDONED = 9  # Its worker went silent.


class Failure(NamedTuple):
    error_type: str
    message: str
    place: str = ""
    traceback: str = ""
    delay: float = 0.0  # Seconds, for DEFERRED.
    late_output: str | None = None  # What a handler returned after its timeout, if an undo may want it.


class Outcome(NamedTuple):
    """The end of one attempt. Its times are on the clock of `units.monotonic_us`."""

    index: int  # type: ignore[assignment]  # It hides tuple.index, which nobody needs.
    end: End
    payload: Any = None  # The stored output of a success, nothing for RETURNED, and otherwise a Failure.
    started_us: int | None = None  # None if the handler was never called, or nobody knows when.
    finished_us: int | None = None  # None stands for the moment at which it is recorded.

    @property
    def may_have_run(self) -> bool:
        """Whether its handler may have been called. A worker hands a job back with no start only if it is sure."""
        return self.end != End.UNIMPORTABLE and (self.end != End.RETURNED or self.started_us is not None)

    @property
    def output(self) -> str | None:
        """What its handler returned, also if that was too late."""
        if isinstance(self.payload, Failure):
            return self.payload.late_output
        return self.payload if isinstance(self.payload, str) else None


class Branch(NamedTuple):
    """One claimed job."""

    index: int  # type: ignore[assignment]  # It hides tuple.index, which nobody needs.
    item: str  # As it is stored.
    attempt: int


# From a plain tuple. Every job passes through these, which are twice as quick as calling the class.
to_outcome: Callable[[tuple[Any, ...]], Outcome] = partial(tuple.__new__, Outcome)
to_branch: Callable[[tuple[int, str, int]], Branch] = partial(tuple.__new__, Branch)


class LeaseKey(NamedTuple):
    step_id: int
    token: int


# The outcomes that await recording.
Reports = dict[LeaseKey, list[Outcome]]


class AssignmentKey(NamedTuple):
    """What a process keeps an assignment under. After a restore, a step's id and a revision can come again."""

    step_id: int
    revision: int
    number: int
    name: str


class Assignment(NamedTuple):
    """What the branches of one step have in common."""

    workflow_id: int
    run_uid: str
    revision: int
    step_id: int
    number: int  # The step's, in its run.
    name: str
    plan: StepPlan
    state: Entries
    argument: str
    step_names: str  # One on each line: the targets of `_next_step`.

    def key_of(self, number: int, index: int) -> str:
        """The idempotency key of a job of this run, given its step's number."""
        return f"{self.run_uid}-{number}-{index}"

    @property
    def identity(self) -> AssignmentKey:
        return AssignmentKey(self.step_id, self.revision, self.number, self.name)


@dataclass(slots=True)
class Lease:
    """Jobs of one step that were claimed together."""

    assignment: Assignment
    token: int
    branches: list[Branch]
    isolated: bool  # Each must run alone in a process.
    deadline_in_us: int | None

    @property
    def key(self) -> LeaseKey:
        return LeaseKey(self.assignment.step_id, self.token)


class StepView(NamedTuple):
    """What a worker must know about a step whose jobs it holds."""

    may_start: bool
    ended: bool
    owners: dict[int, int]  # The worker of each live token.

    @classmethod
    def of(cls, step: "Step", leases: Leases) -> "StepView":
        return cls(step.may_start, step.status != StepStatus.RUNNING, leases.owners())

    def allows(self, token: int, worker: int) -> bool:
        """Whether that lease's jobs may still start."""
        return self.may_start and self.owners.get(token) == worker

"""What the coordinator and a child say to each other. Users' values travel as stored text."""

from typing import Any, NamedTuple

from django_queuety.engine.messages import Assignment, AssignmentKey, End, Failure, LeaseKey
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.slots import JobKey

# An Outcome or a Branch as a plain tuple. There is one for each job, and named tuples are slow to pickle.
Packed = tuple[Any, ...]


class Verdict(NamedTuple):
    """How a job ends that cannot report for itself."""

    end: End
    failure: Failure | None


class Surroundings(NamedTuple):
    """What a child that does not run the project's script needs, to set Django up as its parent has it."""

    argv: list[str]
    database_names: dict[str, Any]
    settings: dict[str, bytes | None]  # Each is pickled, or None if it cannot be.


# From the coordinator.


class Start(NamedTuple):
    """The first message."""

    config: WorkerConfig
    surroundings: Surroundings | None


class Learn(NamedTuple):
    assignment: Assignment


class Forget(NamedTuple):
    assignments: list[AssignmentKey]


class Run(NamedTuple):
    assignment: AssignmentKey
    token: int
    branches: list[Packed]
    start_by_us: int
    urgent: bool


class Recall(NamedTuple):
    lease: LeaseKey
    revoke: bool


class Interrupt(NamedTuple):
    job: JobKey
    pool: str


class Retire(NamedTuple):
    """No more jobs will come."""


class Exit(NamedTuple):
    """Every job is accounted for, so run the exit hooks and end."""


# From a child.


class Ready(NamedTuple):
    pass


class Results(NamedTuple):
    outcomes: dict[LeaseKey, list[Packed]]


class Interrupted(NamedTuple):
    job: JobKey
    verdict: Verdict | None  # None if the job had just ended.


class LoopBlocked(NamedTuple):
    job: JobKey | None  # None if the code on the loop belongs to no job.
    place: str
    since_us: int  # The loop's last pulse.
    recalled: list[LeaseKey]  # No further job of these will start.


class Spoiled(NamedTuple):
    """A handler has left the process unfit for other jobs."""

    reason: str


Order = Start | Learn | Forget | Run | Recall | Interrupt | Retire | Exit
Answer = Ready | Results | Interrupted | LoopBlocked | Spoiled

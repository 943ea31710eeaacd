"""What a step's branches stand for. Besides a handler's job, one can be a wait, a child run or an undo."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from django.utils.translation import gettext as _

from django_queuety import job_ids, kinds
from django_queuety.kinds.undo import Target
from django_queuety.leases import to_ranges
from django_queuety.models import Step, Workflow
from django_queuety.reports.rows import light_runs
from django_queuety.vocabulary import JobStatus, RunStatus

WAITS = tuple(kind.name for kind in kinds.every() if kind.waits_for)
UNDOS = tuple(kind.name for kind in kinds.every() if kind.undoes)


class Counts(NamedTuple):
    total: int
    succeeded: int
    failed: int
    running: int
    waiting: int
    superseded: int


@dataclass(frozen=True)
class Branch:
    job_id: int
    undone_id: int | None  # For an undo, the job that it undoes.
    child: Workflow | None  # The child run that it is, or that it undoes.

    @property
    def index(self) -> int:
        """The index that people know it by. An undo goes by that of the branch which it undoes."""
        return job_ids.index_of(self.undone_id or self.job_id)


def is_wait(step: Step) -> bool:
    return step.kind in WAITS


def is_undo(step: Step) -> bool:
    return step.kind in UNDOS


def has_children(step: Step) -> bool:
    """Whether its branches are child runs, or the undoing of them. It needs no plan."""
    return step.is_parked and not is_wait(step)


def shown_name(step: Step) -> str:
    """An undo has the name of the step that it undoes, and must not pass for it."""
    return kinds.named(step.kind).title(step) if is_undo(step) else step.name


def counts(step: Step) -> Counts:
    """The engine counts a wait that has begun as running. To a person it is waiting."""
    parked = step.running if is_wait(step) else 0
    return Counts(
        step.total, step.succeeded, step.failed, step.running - parked, step.waiting + parked, step.superseded
    )


def shown_status(step: Step, status: str) -> tuple[str, str]:
    """The status that a branch is drawn in, and its label."""
    if status == JobStatus.RUNNING and is_wait(step):
        status = JobStatus.PENDING.value
    if status == JobStatus.RUNNING and has_children(step) and not step.may_start:
        return RunStatus.PAUSED.value, _("held")
    return str(status), str(JobStatus(status).label)


def branches(steps_by_job: dict[int, Step]) -> dict[int, Branch]:
    """By job id. It makes one query if there are undos among them, and one if there are child runs."""
    undone = _undone_ids([job_id for job_id, step in steps_by_job.items() if is_undo(step)])
    parents = {job_id: undone.get(job_id, job_id) for job_id, step in steps_by_job.items() if has_children(step)}
    children = {run.parent_job_id: run for run in light_runs().filter(parent_job_id__in=parents.values())}
    return {job_id: Branch(job_id, undone.get(job_id), children.get(parents.get(job_id))) for job_id in steps_by_job}


def _undone_ids(undo_ids: Collection[int]) -> dict[int, int]:
    """By the id of each of these undo jobs, that of the job which it undoes."""
    steps = Step.every.filter(pk__in={job_ids.step_of(job_id) for job_id in undo_ids}).order_by()
    undone: dict[int, int] = {}
    for step_id, argument in steps.values_list("pk", "argument"):
        target = Target.load(argument)
        indexes = list(chain.from_iterable(to_ranges(target.bounds)))
        own = (job_id for job_id in undo_ids if job_ids.step_of(job_id) == step_id)
        undone |= {job_id: job_ids.first_of(target.step_id) + indexes[job_ids.index_of(job_id)] for job_id in own}
    return undone

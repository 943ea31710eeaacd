"""The child runs that are worth showing under their parent's steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nsmallest

from django.db.models import Q

from django_queuety import job_ids
from django_queuety.leases import Leases
from django_queuety.models import Job, Step, Workflow
from django_queuety.reports.branches import branches, has_children
from django_queuety.reports.reasons import Reason, why_waiting
from django_queuety.reports.rows import current_steps
from django_queuety.reports.workers import Fleet

MOST_CHILDREN = 12  # For each step.


@dataclass(frozen=True)
class Child:
    index: int
    job_id: int  # The parent's branch.
    run: Workflow
    step: Step  # The one that the child is at.
    reason: Reason | None


def children_of(steps: Sequence[Step], fleet: Fleet) -> dict[int, list[Child]]:
    """By step id: all the children of a narrow step, and the first failed and unfinished ones of a wide step."""
    chosen = _chosen([step for step in steps if has_children(step)])
    found = branches(dict(sorted(chosen.items()))).values()
    current = current_steps([branch.child for branch in found if branch.child])
    children = defaultdict(list)
    for branch in found:
        if (run := branch.child) and (step := current.get(run.pk)):
            child = Child(branch.index, branch.job_id, run, step, why_waiting(run, step, fleet))
            children[job_ids.step_of(branch.job_id)].append(child)
    return dict(children)


def _chosen(steps: list[Step]) -> dict[int, Step]:
    """The step of each job whose child is to be shown."""
    chosen: dict[int, Step] = {}
    failed, each = Q(pk__in=[]), MOST_CHILDREN // 2
    for step in steps:
        if step.total <= MOST_CHILDREN:
            indexes = list(range(step.next_index))
        else:
            indexes = nsmallest(each, Leases(step.leases).all_held())
        chosen |= dict.fromkeys(map(step.job_id, indexes), step)
        if step.failed:
            failed |= Q(pk__in=Job.objects.filter(cause__isnull=False, id__range=step.job_ids).values("id")[:each])
    by_id = {step.pk: step for step in steps}
    return chosen | {pk: by_id[step_id] for pk, step_id in Job.objects.filter(failed).values_list("pk", "step")}

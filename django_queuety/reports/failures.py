"""Failures grouped by cause: the exception's type and its place in the code."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from django.db.models import Max, Q, Subquery

from django_queuety.models import Attempt, Job, Step, Workflow
from django_queuety.reports.branches import branches

MOST_CAUSES = 8


@dataclass(frozen=True)
class FailureGroup:
    step: Step
    cause: int
    count: int
    # The rest is of its first branch. The last three are users' data.
    job_id: int
    index: int
    child: Workflow | None
    error_type: str
    place: str
    message: str
    traceback: str


def cause_counts(step: Step) -> list[tuple[int, int]]:
    """Each cause with its number of failed branches, largest first."""
    return [(int(cause), count) for cause, count in Counter(json.loads(step.causes or "{}")).most_common()]


def failure_groups(steps: Iterable[Step], most: int = MOST_CAUSES) -> list[FailureGroup]:
    """The first `most` groups: step by step in the order given, and largest first within each."""
    wanted = [(step, cause, count) for step in steps for cause, count in cause_counts(step)][:most]
    if not wanted:
        return []
    firsts = Q()
    for step, cause, _ in wanted:
        firsts |= Q(pk=Subquery(Job.objects.filter(cause=cause, id__range=step.job_ids).values("id")[:1]))
    jobs = Job.objects.filter(firsts).only("step", "index", "cause", "error_type", "error_message")
    samples = {(job.step_id, job.cause): job for job in jobs}
    last = Attempt.objects.filter(job__in=list(samples.values())).order_by().values("job").annotate(last=Max("id"))
    # A branch that a deadline overtook while it waited has no attempt that failed in that way.
    attempts = {(one.job_id, one.error_type): one for one in Attempt.objects.filter(pk__in=last.values("last"))}
    groups, by_id = [], {step.pk: step for step, _, _ in wanted}
    sampled = branches({job.pk: by_id[job.step_id] for job in samples.values()})
    for step, cause, count in wanted:
        if job := samples.get((step.pk, cause)):  # A retry may have cleared it since the step was read.
            attempt = attempts.get((job.pk, job.error_type))
            place, traceback = (attempt.place, attempt.traceback) if attempt else ("", "")
            branch, error = sampled[job.pk], (job.error_type, place, job.error_message, traceback)
            groups.append(FailureGroup(step, cause, count, job.pk, branch.index, branch.child, *error))
    return groups


def next_retry(step: Step) -> Job | None:
    """The branch that is first in line for another attempt, if an error put it there."""
    if step.retry_us is None or step.is_parked:
        return None
    waiting = Job.objects.filter(step=step, due_us__isnull=False).order_by("due_us", "id")
    job = waiting.only("index", "error_type", "error_message", "failures").first()
    return job if job and job.error_type else None

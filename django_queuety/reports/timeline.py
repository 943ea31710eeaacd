"""When each branch of a narrow fan-out ran, on one time axis."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from django.db.models import Q

from django_queuety import kinds
from django_queuety.models import Attempt, Job, Step
from django_queuety.reports import previews
from django_queuety.reports.branches import branches, is_undo
from django_queuety.reports.previews import Preview
from django_queuety.vocabulary import JobStatus

MOST_BRANCHES = 40
_MOST_ATTEMPTS = 200


@dataclass(frozen=True)
class Span:
    status: str
    start_us: int
    end_us: int


@dataclass(frozen=True)
class BranchTimes:
    job_id: int
    index: int
    status: str
    item: Preview | None
    spans: list[Span]  # Its failed attempts, then its last.


def timelines(steps: Sequence[Step], now_us: int, *, with_data: bool) -> dict[int, list[BranchTimes]]:
    """By step id. The steps must have at most MOST_BRANCHES branches each."""
    ranges = Q(pk__in=[])
    for step in steps:
        ranges |= Q(id__range=step.job_ids)
    item_head = previews.head("stored_item", previews.LINE)
    jobs = list(Job.objects.filter(ranges).values_list("id", "step", "status", "started_us", "finished_us", item_head))
    attempts = Attempt.objects.filter(job__in=[job_id for job_id, *_ in jobs], started_us__isnull=False).order_by("-id")
    spans: dict[int, list[Span]] = defaultdict(list)
    for job_id, start, end in attempts.values_list("job", "started_us", "finished_us")[:_MOST_ATTEMPTS]:
        spans[job_id].insert(0, Span(JobStatus.FAILED, start or 0, end or 0))
    has_items = {step.pk for step in steps if with_data and kinds.named(step.kind).has_items and not is_undo(step)}
    by_id, times = {step.pk: step for step in steps}, defaultdict(list)
    known = branches({job_id: by_id[step_id] for job_id, step_id, *_ in jobs})
    for job_id, step_id, status, start, end, item in jobs:
        drawn = any(span.start_us == start for span in spans[job_id])
        if start and not drawn and status != JobStatus.PENDING and (end or status == JobStatus.RUNNING):
            spans[job_id].append(Span(status, start, max(start, end or now_us)))
        shown = previews.preview(item, previews.LINE) if step_id in has_items else None
        times[step_id].append(BranchTimes(job_id, known[job_id].index, status, shown, spans[job_id]))
    return dict(times)

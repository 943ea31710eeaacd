"""Throughput and time left."""

from dataclasses import dataclass

from django.db.models import Count, Min

from django_queuety.models import Job, Step
from django_queuety.units import SECOND
from django_queuety.vocabulary import JobStatus, StepStatus

_RECENT_US = 60 * SECOND
_RECENT_JOBS = 1000


@dataclass(frozen=True)
class Pace:
    per_second: float
    left_us: int | None = None


def elapsed_us(step: Step, now_us: int) -> int:
    return max(0, (step.finished_us or now_us) - (step.started_us or now_us))


def average_pace(step: Step, now_us: int) -> Pace | None:
    ended, span = step.succeeded + step.failed, elapsed_us(step, now_us)
    return Pace(ended * SECOND / span) if ended and span else None


def current_pace(step: Step, needed: int | None, now_us: int) -> Pace | None:
    """From the branches that ended last, so that an earlier pause or failure does not skew it."""
    if step.status != StepStatus.RUNNING:
        return average_pace(step, now_us)
    stop = step.job_ids[0] + step.next_index
    recent = Job.objects.filter(
        id__range=(max(step.job_ids[0], stop - step.running - _RECENT_JOBS), stop - 1),
        status__in=(JobStatus.SUCCEEDED, JobStatus.FAILED),
        finished_us__gt=now_us - _RECENT_US,
    ).aggregate(count=Count("id"), since=Min("started_us"))
    if recent["since"] and recent["since"] < now_us:
        per_second = recent["count"] * SECOND / (now_us - recent["since"])
    elif step.running and (average := average_pace(step, now_us)):
        per_second = average.per_second
    else:
        return None
    left = needed - step.succeeded if needed else step.total - step.succeeded - step.failed
    return Pace(per_second, round(left * SECOND / per_second))

"""Progress, throughput and time left.

Throughput comes from the times of a step's last branches, because the step's own include any spent failed or paused.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from django.db.models import Q

from django_queuety.definition.plan import StepPlan
from django_queuety.models import Job, Step
from django_queuety.units import SECOND
from django_queuety.vocabulary import JobStatus, StepStatus

_RECENT_US = 60 * SECOND
_LIVE_SAMPLE = 1000
_ENDED_SAMPLE = 200  # A page has one live step, but may have twenty that have ended.


@dataclass(frozen=True)
class Pace:
    per_second: float
    left_us: int | None = None


class _Span(NamedTuple):
    start_us: int
    end_us: int
    has_ended: bool


def ended(step: Step) -> int:
    """The branches that every measure of progress counts as done."""
    return step.succeeded + step.failed + step.superseded


def elapsed_us(step: Step, now_us: int) -> int:
    return max(0, (step.finished_us or now_us) - (step.started_us or now_us))


def paces(steps: Sequence[Step], now_us: int) -> dict[int, float]:
    """By step id, the branches that end in a second, where that can be told. It makes one query."""
    samples = _samples(steps, now_us)
    rates = {
        step.pk: (_live_rate if step.status == StepStatus.RUNNING else _final_rate)(step, samples[step.pk], now_us)
        for step in steps
    }
    return {pk: rate for pk, rate in rates.items() if rate}


def pace_of(step: Step, plan: StepPlan, per_second: float) -> Pace:
    if step.status != StepStatus.RUNNING or _may_wait(plan):
        return Pace(per_second)
    left = plan.needed - step.succeeded if plan.needed else step.total - ended(step)
    return Pace(per_second, round(left * SECOND / per_second))


def _may_wait(plan: StepPlan) -> bool:
    """Whether it or a child run has a wait. Then the branches that have ended say nothing about those left."""
    below = (step for handler in plan.handlers if handler.child for step in handler.child.plan.steps)
    return plan.kind.waits_for is not None or any(map(_may_wait, below))


def _samples(steps: Sequence[Step], now_us: int) -> dict[int, list[_Span]]:
    ranges = Q(pk__in=[])
    for step in steps:
        # Workers' slots bound the running jobs, but nothing need bound the unfinished children.
        running = min(step.running, _LIVE_SAMPLE) if step.is_parked else step.running
        size = running + _LIVE_SAMPLE if step.status == StepStatus.RUNNING else _ENDED_SAMPLE
        first = step.job_id(0)
        ranges |= Q(id__gte=first + max(0, step.next_index - size), id__lt=first + step.next_index)
    jobs = Job.objects.filter(ranges).order_by().values_list("step", "status", "started_us", "finished_us")
    samples = defaultdict(list)
    for step_id, status, start, end in jobs:
        if start and status == JobStatus.RUNNING:
            samples[step_id].append(_Span(start, now_us, has_ended=False))
        elif start and end and status in (JobStatus.SUCCEEDED, JobStatus.FAILED):
            samples[step_id].append(_Span(start, end, has_ended=True))
    return samples


def _live_rate(step: Step, sample: list[_Span], now_us: int) -> float:
    recent = [span for span in sample if span.end_us > now_us - _RECENT_US]
    if any(span.has_ended for span in recent):
        return _rate(recent)
    return _rate(sample) if step.running else 0


def _final_rate(step: Step, sample: list[_Span], now_us: int) -> float:
    """A wide step has its average, unless the sample is so much faster that the step must have stood still."""
    sampled = _rate([span for span in sample if span.has_ended])
    if step.next_index <= _ENDED_SAMPLE:
        return sampled
    average = (step.succeeded + step.failed) * SECOND / max(1, elapsed_us(step, now_us))
    return average if sampled <= 2 * average else 0


def _rate(sample: list[_Span]) -> float:
    """A stretch in which none ran is left out if it is long. Regular ones, as under a rate limit, count."""
    if not sample:
        return 0
    gaps, first = [], min(sample).start_us
    reached = first
    for span in sorted(sample):
        gaps.append(max(0, span.start_us - reached))
        reached = max(reached, span.end_us)
    longest = max(SECOND, 2 * median_low(gaps))
    working = reached - first - sum(gap for gap in gaps if gap > longest)
    return sum(span.has_ended for span in sample) * SECOND / working if working > 0 else 0

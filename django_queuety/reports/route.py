"""The way that a run has taken through its definition."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from django_queuety.definition.plan import StepPlan
from django_queuety.models import Step, Workflow

_MOST_STOPS = 40
_MOST_JUMPS = 10


@dataclass(frozen=True)
class Stop:
    position: int
    plan: StepPlan
    visits: int
    is_current: bool


@dataclass(frozen=True)
class Jump:
    source: str
    target: str
    backwards: bool
    count: int


@dataclass(frozen=True)
class Route:
    stops: list[Stop]  # In a very long definition, those around the current one.
    before: int  # Stops that are left out, on each side.
    after: int
    jumps: list[Jump]  # The most frequent first.
    arrivals: dict[int, str]  # By visit, the step that jumped to it.


def route(run: Workflow) -> Route:
    """It reads one number for each visit, of which there are at most MAX_TRANSITIONS."""
    if run.plan.unreadable:
        return Route([], 0, 0, [], {})
    visited = Step.objects.filter(workflow=run, number__lt=run.step_count).values_list("position", flat=True)
    positions, plans = list(visited) or [0], run.plan.steps
    visits, here = Counter(positions), positions[-1]
    first = max(0, min(here - _MOST_STOPS // 2, len(plans) - _MOST_STOPS))
    stops = [Stop(n, plan, visits[n], n == here) for n, plan in enumerate(plans[first : first + _MOST_STOPS], first)]
    moves = enumerate(pairwise(positions), 2)
    leaps = {visit: (source, target) for visit, (source, target) in moves if target != source + 1}
    jumps = [
        Jump(plans[source].name, plans[target].name, target <= source, count)
        for (source, target), count in Counter(leaps.values()).most_common(_MOST_JUMPS)
    ]
    arrivals = {visit: plans[source].name for visit, (source, _) in leaps.items()}
    return Route(stops, first, len(plans) - first - len(stops), jumps, arrivals)

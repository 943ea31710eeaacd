"""How much a worker claims, and from which steps.

Capacity is counted in slots. A job weighs one slot, unless its handler has been measured to be fast:
then it weighs the share of the prefetch window that it will take, and more are claimed than can start.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

from django_queuety.definition import StepPlan
from django_queuety.engine.messages import End, Outcome
from django_queuety.engine.record import IMPORT_RETRY_US
from django_queuety.engine.rows import StepRow
from django_queuety.units import monotonic_us
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.process import Flight
from django_queuety.worker.supervisor import Supervisor

_WINDOW_US = 40_000
_SLOW_US = 100_000  # From here on, nothing is prefetched.
_BRIEF_US = 2_000  # Up to here, a result is worth a moment's wait for its siblings.
_MOST_JOBS = 2_000  # Prefetched for one process.
MOST_CLAIMED = 1_500  # In one tick, so that the children work on one batch while the next is written.
_HEADROOM = 0.25  # The share of the slots that prefetching leaves to steps that have nothing here yet.
_HEAVIEST = (1 - _HEADROOM) / 2  # So that each slot has its next job at hand.
_MOST_STEPS = 256


@dataclass(slots=True)
class _Speed:
    mean_us: float
    samples: int


class Capacity:
    def __init__(self, config: WorkerConfig, supervisor: Supervisor) -> None:
        self._config = config
        self._slots = config.slots
        self._supervisor = supervisor
        self._speeds: dict[str, _Speed] = {}
        self._shunned: dict[str, int] = {}
        self._served: dict[str, int] = defaultdict(int)  # Steps, at the last claim.

    @property
    def queues(self) -> Sequence[str]:
        return self._config.queues

    def shunned(self) -> Collection[str]:
        now = monotonic_us()
        return [path for path, until in self._shunned.items() if until > now]

    def shun(self, plan: StepPlan) -> None:
        """For longer than its jobs wait, so that a worker which has the handler gets to them first."""
        self._shunned[plan.path] = monotonic_us() + 2 * IMPORT_RETRY_US

    def observe(self, flight: Flight, outcomes: list[Outcome]) -> None:
        path = flight.assignment.plan.path
        durations = [finished - started for _, _, _, started, finished in outcomes if started and finished]
        if len(durations) < len(outcomes) and not flight.recalled and outcomes[-1][1] == End.RETURNED:
            self._speeds.pop(path, None)  # They waited too long, so it is slower than it was.
        elif durations:
            mean = sum(durations) / len(durations)
            speed = self._speeds.setdefault(path, _Speed(mean, 0))
            speed.mean_us = mean if mean > _SLOW_US else speed.mean_us + (mean - speed.mean_us) * 0.3
            speed.samples += len(durations)

    def is_brief(self, plan: StepPlan) -> bool:
        speed = self._speeds.get(plan.path)
        return speed is not None and speed.mean_us < _BRIEF_US and plan.needed is None

    def weight(self, plan: StepPlan) -> float:
        speed = self._speeds.get(plan.path)
        if speed is None or speed.mean_us > _SLOW_US or not plan.may_prefetch:
            return 1.0
        # A few quick samples do not earn a deep prefetch.
        floor = max(self._slots[plan.pool] / _MOST_JOBS, 1 / speed.samples)
        return max(floor, min(speed.mean_us / _WINDOW_US, _HEAVIEST))

    def is_stocked(self, flight: Flight, left: int) -> bool:
        """Whether `left` more jobs like the flight's are half a prefetch window's worth, and several for each slot."""
        slots = self._slots[flight.pool] * self._config.processes
        return left > 2 * slots and left * flight.weight > slots * _HEAVIEST

    def step_limits(self) -> dict[str, int]:
        return {
            pool: min(max(2 * self._served[pool], min(math.ceil(free), 8) + 1), _MOST_STEPS)
            for pool, free in self._free().items()
            if free > 0
        }

    def allot(self, offers: list[tuple[StepRow, int]]) -> list[int]:
        """Higher priorities first. Equal ones share evenly, but in portions of at least one slot."""
        free, counts = self._free(), [0] * len(offers)
        serving = [child for child in self._supervisor.children if child.serving]
        left = sum(math.inf if child.jobs_left is None else child.jobs_left for child in serving)
        left = min(left, MOST_CLAIMED)
        present = {flight.key[0] for flight in self._supervisor.flights()}
        order = sorted(range(len(offers)), key=lambda n: offers[n][0].pool)
        for (pool, _), group in groupby(order, lambda n: (offers[n][0].pool, offers[n][0].priority)):
            hungry = list(group)
            while hungry:
                sharing, hungry = hungry, []
                for position, n in enumerate(sharing):
                    step, available = offers[n]
                    weight = self.weight(step.plan)
                    usable = free[pool] - (_HEADROOM * self._slots[pool] * len(serving) if weight < 1 else 0)
                    share = min(max(usable / (len(sharing) - position), 1), usable)
                    count = math.floor(share / weight + 1e-9)
                    if free[pool] > 1e-9 and (weight == 1 or (step.id not in present and not counts[n])):
                        count = max(count, math.ceil(min(free[pool], 1) / weight - 1e-9))
                    count = int(min(count, available - counts[n], left))
                    if count > 0:
                        counts[n] += count
                        free[pool] -= count * weight
                        left -= count
                        hungry.append(n)
        self._served.clear()
        for (step, _), count in zip(offers, counts, strict=True):
            self._served[step.pool] += count > 0
        return counts

    def _free(self) -> dict[str, float]:
        serving = sum(child.serving for child in self._supervisor.children)
        free = {pool: float(slots * serving) for pool, slots in self._slots.items()}
        for flight in self._supervisor.flights():
            free[flight.pool] -= len(flight.pending) * flight.weight
        for child in self._supervisor.children:
            if child.stalled and not child.retiring:  # Its slots were not counted above, so its jobs must not be.
                free = {pool: slots + child.load(pool) for pool, slots in free.items()}
        return free

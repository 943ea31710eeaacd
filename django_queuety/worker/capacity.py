"""How much a worker claims: what each step's jobs cost, and so how many fit. See `allotment` for the unit."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from django_queuety.definition.plan import StepPlan
from django_queuety.engine.messages import End, Outcome
from django_queuety.engine.setbacks import IMPORT_RETRY_US
from django_queuety.store.rows import LockedStep
from django_queuety.units import monotonic_us
from django_queuety.worker.allotment import HEADROOM, SLOT, Bid, Budget, divide_up, share_out
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.lease_part import LeasePart

MOST_CLAIMED = 1_500  # In one tick, so that the children work on one batch while the next is written.
LARGE_STATE_BYTES = 32 * 1024

_SLOW_US = 100_000  # From here on, nothing is prefetched.
_BRIEF_US = 2_000  # Up to here, a result is worth a moment's wait for its siblings.
_MOST_JOBS = 2_000  # Prefetched for one process.
_DEAREST_QUICK_JOB = (SLOT - HEADROOM) // 2  # So that each slot has its next job at hand.
_FEW_STEPS = 8
_MOST_STEPS = 256


class Room(NamedTuple):
    """What a worker's processes can take at one moment."""

    slots: dict[str, int]  # For each pool, in the processes that take its jobs.
    used: dict[str, int]  # For each pool, the cost of the jobs in hand.
    jobs_left: int | None  # Under `--max-jobs`.
    step_ids: Collection[int]  # The steps that have jobs here.

    def free(self, pool: str) -> int:
        return self.slots[pool] * SLOT - self.used[pool]


@dataclass(slots=True)
class _Speed:
    mean_us: int
    samples: int


class Capacity:
    """The engine's `Demand`, for a worker."""

    def __init__(self, config: WorkerConfig, room: Callable[[], Room]) -> None:
        self._config = config
        self._slots = config.slots
        self._room = room
        self._speeds: dict[str, _Speed] = {}
        self._shunned: dict[str, int] = {}
        self._served: Counter[str] = Counter()  # The steps of each pool that the last tick moved on.
        self.costs: dict[int, int] = {}  # What one job cost, for each step of the last allotment.

    @property
    def queues(self) -> Sequence[str]:
        return self._config.queues

    def shunned(self) -> Collection[str]:
        now = monotonic_us()
        return [path for path, until in self._shunned.items() if until > now]

    def shun(self, plan: StepPlan) -> None:
        """For longer than its jobs wait, so that a worker which has the handler gets to them first."""
        self._shunned[plan.path] = monotonic_us() + 2 * IMPORT_RETRY_US

    def observe(self, part: LeasePart, outcomes: list[Outcome]) -> None:
        """Learn how long a handler takes."""
        path = part.assignment.plan.path
        durations = [
            outcome.finished_us - outcome.started_us
            for outcome in outcomes
            if outcome.started_us is not None and outcome.finished_us is not None
        ]
        if len(durations) < len(outcomes) and not part.recalled and outcomes[-1].end == End.RETURNED:
            self._speeds.pop(path, None)  # They waited too long, so it is slower than it was.
        elif durations:
            mean = sum(durations) // len(durations)
            speed = self._speeds.setdefault(path, _Speed(mean, 0))
            speed.mean_us = mean if mean > _SLOW_US else (7 * speed.mean_us + 3 * mean) // 10
            speed.samples += len(durations)

    def is_brief(self, plan: StepPlan) -> bool:
        speed = self._speeds.get(plan.path)
        return speed is not None and speed.mean_us < _BRIEF_US and plan.needed is None

    def is_stocked(self, part: LeasePart, left: int) -> bool:
        """Whether `left` more jobs like the part's are half a prefetch's worth, and several for each slot."""
        slots = self._slots[part.pool] * self._config.processes
        return left > 2 * slots and left * part.cost > slots * _DEAREST_QUICK_JOB

    def step_limits(self) -> dict[str, int]:
        """A tick locks a few more steps than can start, or twice as many as the last one had a use for."""
        room, limits = self._room(), {}
        for pool in self._slots:
            if (free := room.free(pool)) > 0:
                few = min(divide_up(free, SLOT), _FEW_STEPS) + 1
                limits[pool] = min(max(2 * self._served[pool], few), _MOST_STEPS)
        return limits

    def allot(self, offers: list[tuple[LockedStep, int]]) -> list[int]:
        room = self._room()
        bids: dict[int, Bid] = {}
        by_pool: dict[str, list[Bid]] = defaultdict(list)
        for step, available in offers:
            bids[step.id] = Bid(step.priority, self._cost(step, available), available, step.id not in room.step_ids)
            by_pool[step.plan.pool].append(bids[step.id])
        jobs = MOST_CLAIMED if room.jobs_left is None else min(room.jobs_left, MOST_CLAIMED)
        for pool in sorted(by_pool):
            budget = Budget(room.slots[pool], room.free(pool), jobs)
            share_out(budget, by_pool[pool])
            jobs = budget.jobs
        self.costs = {step_id: bid.cost for step_id, bid in bids.items()}
        # A step that a rate limit leaves nothing to offer joins the limit's line, which also makes way for others.
        self._served = Counter(
            step.plan.pool
            for step, available in offers
            if bids[step.id].granted or (step.plan.rate_key and not available)
        )
        return [bid.granted for bid in bids.values()]

    def _cost(self, step: LockedStep, available: int) -> int:
        speed = self._speeds.get(step.plan.path)
        if speed is None or speed.mean_us > _SLOW_US or not step.plan.may_prefetch:
            return SLOT
        cost = max(
            min(speed.mean_us, _DEAREST_QUICK_JOB),
            divide_up(SLOT, speed.samples),  # A few quick samples do not earn a deep prefetch.
            self._slots[step.plan.pool] * SLOT // _MOST_JOBS,
        )
        if available and (step.state_bytes or 0) > LARGE_STATE_BYTES:
            # Its jobs fill a slot between them, so a worker holds no more large states than it has slots.
            # The jobs of a wide step share one state, and are prefetched as usual.
            cost = max(cost, divide_up(SLOT, available))
        return min(cost, SLOT)

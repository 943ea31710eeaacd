"""The room that a worker's children have, and how a lease is divided among them."""

from collections.abc import Iterable

from django_queuety.worker.allotment import SLOT
from django_queuety.worker.capacity import Room
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.lease_part import LeasePart
from django_queuety.worker.process import ChildProcess


def room(config: WorkerConfig, children: list[ChildProcess], unplaced: list[LeasePart]) -> Room:
    """Jobs in a child that is on its way out still count, so that replacing it adds no concurrency.

    Jobs in a stalled child do not, or they would keep its stand-in idle. Since each retiring child is
    replaced, only a few of those are excused, or stalls could add processes without end.
    """
    unexcused = [child for child in children if child.retiring and child.stall][config.processes :]
    slots, used = dict.fromkeys(config.slots, 0), dict.fromkeys(config.slots, 0)
    serving = set()
    for child in children:
        for pool, count in config.slots.items():
            if child.serves(pool):
                slots[pool] += count
                serving.add(child)
        for part in child.parts.values():
            if not child.is_stalled_for(part.pool) or child in unexcused:
                used[part.pool] += part.load
    for part in unplaced:
        used[part.pool] += part.load
    jobs_left = None if config.max_jobs is None else sum(child.accepts(config.max_jobs) for child in serving)
    steps = {key.step_id for child in children for key in child.parts} | {part.key.step_id for part in unplaced}
    return Room(slots, used, jobs_left, steps)


def divide(lease: LeasePart, jobs: int, children: Iterable[ChildProcess]) -> dict[ChildProcess, int]:
    """Level the children's loads, but never split less than one slot's worth. Jobs may be left over."""
    cost, shares = lease.cost, {}
    loads = {child: child.load(lease.pool) for child in children if child.serves(lease.pool)}
    for child in sorted(loads, key=loads.__getitem__, reverse=True):
        level = (sum(loads.values()) + jobs * cost) // len(loads)
        load = loads.pop(child)
        fair = (level - load + cost // 2) // cost if jobs * cost > SLOT else 0
        beyond_others = jobs - sum(other.accepts(jobs) for other in loads)
        if (count := child.accepts(min(max(fair, beyond_others), jobs))) > 0:
            shares[child] = count
            jobs -= count
    return shares

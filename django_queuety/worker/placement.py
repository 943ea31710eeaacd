"""How a claim is divided among a worker's children."""

import math
from collections.abc import Iterable

from django_queuety.worker.process import ChildProcess, Flight


def divide(flight: Flight, jobs: int, children: Iterable[ChildProcess]) -> dict[ChildProcess, int]:
    """Level the children's loads, but never split less than one slot's worth. Jobs may be left over."""
    weight, shares = flight.weight, {}
    loads = {child: child.load(flight.pool) for child in children if child.serving}
    for child in sorted(loads, key=loads.__getitem__, reverse=True):
        level = (sum(loads.values()) + jobs * weight) / len(loads)
        load = loads.pop(child)
        count = math.floor((level - load) / weight + 0.5) if jobs * weight > 1 else 0
        others = sum(math.inf if other.jobs_left is None else other.jobs_left for other in loads)
        if count := int(min(max(count, jobs - others, 0), jobs, child.jobs_left or math.inf)):
            shares[child] = count
            jobs -= count
    return shares

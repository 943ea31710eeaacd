"""How a lease is divided among a worker's children."""

from collections.abc import Iterable

from django_queuety.worker.allotment import SLOT
from django_queuety.worker.lease_part import LeasePart
from django_queuety.worker.process import ChildProcess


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

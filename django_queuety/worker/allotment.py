"""Sharing a pool's free slots between the steps that want them. This is arithmetic alone.

Room is counted in microseconds of work. A slot holds SLOT of them. A job costs a whole slot, unless its
handler is known to be quick. Then it costs as long as it takes, so more are claimed than can start at once.
"""

from dataclasses import dataclass
from itertools import groupby

SLOT = 40_000
HEADROOM = SLOT // 4  # The part of each slot that quick jobs leave to steps that have nothing here yet.


@dataclass(slots=True)
class Bid:
    """One step's wish for jobs."""

    priority: int
    cost: int  # Of each job.
    wanted: int
    newcomer: bool  # The worker has none of its jobs.
    granted: int = 0


@dataclass(slots=True)
class Budget:
    """What one pool has left to give."""

    slots: int
    free: int  # It is negative while more has been claimed than fits.
    jobs: int  # The most that may be granted, however cheap they are.


def share_out(budget: Budget, bids: list[Bid]) -> None:
    """Grant the bids, which come in order of right. Higher priorities go first, and equal ones share evenly."""
    for _, peers in groupby(bids, key=lambda bid: bid.priority):
        hungry = list(peers)
        while hungry:
            hungry = _deal_round(budget, hungry)


def _deal_round(budget: Budget, bids: list[Bid]) -> list[Bid]:
    """Give each bid one portion. Returns those that took any, since they may take what the others left."""
    served = []
    for position, bid in enumerate(bids):
        count = min(_portion(budget, bid, sharers=len(bids) - position), bid.wanted - bid.granted, budget.jobs)
        if count > 0:
            bid.granted += count
            budget.free -= count * bid.cost
            budget.jobs -= count
            served.append(bid)
    return served


def _portion(budget: Budget, bid: Bid, sharers: int) -> int:
    """The jobs in an even share. A share is at least one slot, so that a crowd takes turns in useful amounts."""
    if budget.free <= 0:
        return 0
    if bid.cost == SLOT:
        return max(budget.free // sharers // SLOT, 1)
    usable = budget.free - HEADROOM * budget.slots
    count = min(max(usable // sharers, SLOT), usable) // bid.cost
    if bid.newcomer and not bid.granted:
        # The headroom is kept for this: a newcomer may fill one slot of it.
        return max(count, divide_up(min(budget.free, SLOT), bid.cost))
    return count


def divide_up(amount: int, size: int) -> int:
    return (amount + size - 1) // size

"""Starting the branches that take no slot. Each goes under a lease of nobody's, and ends by an outcome like any other.

For a child run, the outcome comes as its answer in the inbox (`children`). For a wait, `waits` makes it.
"""

from django_queuety.engine import children, waits
from django_queuety.engine.leasing import available, lease_out
from django_queuety.engine.messages import Reports
from django_queuety.engine.schedule import may_park
from django_queuety.engine.suspects import Suspects
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedStep

# In one tick. Starting a child costs as much as some twenty branches, and other runs wait for the tick.
_MOST_CHILDREN = 100


def park(changes: Changes, steps: list[LockedStep], *, even_if_paused: bool = False) -> Reports:
    """Returns the outcomes of the branches that turn out to have nothing to wait for."""
    counts, fresh_from = {}, {}
    for step in sorted(steps, key=lambda step: step.served_us):
        if may_park(step, changes.now, even_if_paused):
            count = available(step, changes.now)
            if step.plan.has_children:
                count = _children_that_fit(changes, step, count)
            else:
                waits.begin(step)
            if count:
                counts[step], fresh_from[step] = count, step.next_index
                step.served_us = changes.now
    leases = lease_out(changes, counts, Suspects())
    if leases:
        changes.jobs.write()  # Some of these jobs may end in this very transaction.
    of_children = {step: found for step, found in leases.items() if step.plan.has_children}
    return children.ask(changes, of_children, fresh_from)


def _children_that_fit(changes: Changes, step: LockedStep, wanted: int) -> int:
    count, size = min(wanted, _MOST_CHILDREN - changes.children_started), children.state_bytes(step)
    # A step gets its first child whatever the size. Its own state has been counted already, and is no smaller.
    count = min(count, 1 + changes.room_in_bytes // max(size, 1))
    changes.has_room_for((count - 1) * size if count else 0)
    changes.children_started += count
    changes.again |= count < wanted
    return count

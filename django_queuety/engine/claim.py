"""Choosing what a worker claims, among the steps that its tick holds."""

from collections.abc import Collection, Sequence
from typing import Protocol

from django_queuety.engine.gates import Gates
from django_queuety.engine.leasing import available, lease_out
from django_queuety.engine.messages import Lease
from django_queuety.engine.schedule import schedule
from django_queuety.engine.suspects import Suspects
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedStep
from django_queuety.vocabulary import Pool


class Demand(Protocol):
    """What a worker can take on."""

    @property
    def queues(self) -> Sequence[str]:
        """Empty means all."""

    def shunned(self) -> Collection[str]:
        """Handlers that it could not import just now."""

    def step_limits(self) -> dict[str, int]:
        """For each pool that has room, the most steps worth locking."""

    def allot(self, offers: list[tuple[LockedStep, int]]) -> list[int]:
        """How many branches to claim of each step, given the most it has. The steps come in order of right."""


class Claimant:
    """One worker, as it claims."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        # The bulk lines and the others take turns at going first, so that neither can starve the other.
        self._bulk_goes_first = False

    def claim(self, changes: Changes, gates: Gates, suspects: Suspects) -> list[Lease]:
        steps, now = self._ready_steps(changes), changes.now
        gates.lock_for(steps)
        counts = self.demand.allot([(step, gates.offer(step, available(step, now))) for step in steps])
        allotted = {step: count for step, count in zip(steps, counts, strict=True) if count}
        leases = lease_out(changes, allotted, suspects)
        for step in steps:
            claimed = sum(len(lease.branches) for lease in leases.get(step, ()))
            gates.spend(step, claimed)
            if step in allotted:
                # If fewer were due than it was allotted, other steps may have gone without for nothing.
                changes.again |= claimed < allotted[step] and len(steps) > 1
                step.served_us = now + 1  # Behind even the steps that were made just now.
        for step in steps:
            if available(step, now):
                gates.queue_up(step)
        if allotted:
            self._bulk_goes_first = not next(iter(allotted)).run.is_bulk
        return [lease for found in leases.values() for lease in found]

    def _ready_steps(self, changes: Changes) -> list[LockedStep]:
        """Those that this worker could serve, in order of right."""
        shunned, queues = self.demand.shunned(), self.demand.queues
        steps = []
        for step in changes.steps.values():
            schedule(step, changes.now)
            is_ours = not queues or step.queue in queues or step.pool == Pool.SIGNAL
            if step.ready and is_ours and step.plan.path not in shunned:
                steps.append(step)
        return sorted(steps, key=self._place_in_line)

    def _place_in_line(self, step: LockedStep) -> tuple[int, bool, int, int]:
        return -step.priority, bool(step.run.is_bulk) != self._bulk_goes_first, step.served_us, step.id

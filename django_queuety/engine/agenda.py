"""What one tick is to do, and what it did."""

from collections.abc import Collection
from dataclasses import dataclass, field

from django_queuety.engine.messages import Lease, Reports, StepView
from django_queuety.engine.setbacks import Setback
from django_queuety.store.rows import LockedRun


@dataclass(slots=True)
class Agenda:
    """An ordinary tick records its reports and takes on whatever else is due. The rest is for `faults`."""

    reports: Reports
    wait_for: int | None = None  # A step whose run's lock it waits for. Other locked runs are skipped.
    avoided: Collection[int] = ()  # Steps to leave alone.
    only: Collection[int] | None = None  # Steps to take, with no others.
    record_only: bool = False  # It neither judges nor claims.
    obstacle: str = ""  # It fails its steps, for this reason.


@dataclass(slots=True)
class Tick:
    """What a tick did, and what its worker should do next."""

    leases: list[Lease] = field(default_factory=list)
    unrecorded: Reports = field(default_factory=dict)  # To pass to the next tick.
    contended: int | None = None  # A step that was wanted, but whose run another transaction had.
    again: bool = False  # More work may be ready now.
    wake_in_us: int | None = None  # When some step next falls due.
    views: dict[int, StepView] = field(default_factory=dict)  # Of every step that it held.
    setbacks: list[Setback] = field(default_factory=list)
    ended_runs: list[LockedRun] = field(default_factory=list)


class StepFault(Exception):
    """A tick was rolled back because of something in one of these steps. Its cause is the error."""

    def __init__(self, run_ids: dict[int, int]) -> None:
        super().__init__(run_ids)
        self.run_ids = run_ids  # By step id.

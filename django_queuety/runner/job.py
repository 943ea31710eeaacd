"""One attempt, as its handler and its process see it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from django_queuety.engine.messages import LeaseKey
from django_queuety.units import monotonic_us, to_us

if TYPE_CHECKING:
    from django_queuety.runner.work import Work


@dataclass(eq=False)
class HeldLease:
    """A lease as the process that runs its jobs holds it."""

    work: "Work"
    token: int
    start_by_us: float = float("inf")  # Those that have not started by then are handed back.
    recalled: bool = False  # None of them may start any more.
    revoked: bool = False  # Their results would be refused.
    key: LeaseKey = field(init=False)

    def __post_init__(self) -> None:
        self.key = LeaseKey(self.work.assignment.step_id, self.token)

    def recall(self, *, revoke: bool) -> None:
        self.recalled = True
        self.revoked = self.revoked or revoke

    def is_stale(self, now: int) -> bool:
        """Whether it is too late to start one of its jobs."""
        return self.recalled or now > self.start_by_us


class SyncCalls(Protocol):
    """The `sync_to_async` calls of one job, which have database connections of their own."""

    def end(self) -> Future[None] | None:
        """Take those connections back. If that takes a while, the future says when it is done."""


class RunningJob:
    __slots__ = (
        "attempt",
        "has_ended",
        "index",
        "item",
        "lease",
        "left_open",
        "on_start",
        "overdue",
        "plan",
        "started_us",
        "sync_calls",
    )

    def __init__(self, lease: HeldLease, index: int, item: str, attempt: int) -> None:
        self.lease = lease
        self.index = index
        self.item = item
        self.attempt = attempt
        self.plan = lease.work.assignment.plan.handler(index)
        self.started_us: int | None = None  # None until the handler is called.
        self.overdue = False
        self.on_start: Callable[[int], object] | None = None
        self.sync_calls: SyncCalls | None = None  # Set by whoever runs the first of them.
        self.left_open: str | None = None  # An alias on which another thread had to roll back the job's transaction.
        self.has_ended = False

    def start(self) -> bool:
        """Start the timeout's clock. False if it is too late to call the handler."""
        now = monotonic_us()
        if self.lease.is_stale(now):
            return False
        self.started_us = now
        if self.on_start:
            self.on_start(now)
        return True

    def has_timed_out(self, now: int) -> bool:
        timeout = self.plan.options.timeout
        if timeout is None or self.started_us is None:
            return self.overdue
        return self.overdue or now - self.started_us > to_us(timeout)

    @property
    def workflow_id(self) -> int:
        return self.lease.work.assignment.workflow_id

    @property
    def step(self) -> str:
        return self.lease.work.assignment.name

    @property
    def cancelled(self) -> bool:
        return self.lease.revoked or self.has_timed_out(monotonic_us())

    @property
    def idempotency_key(self) -> str:
        assignment = self.lease.work.assignment
        return assignment.key_of(assignment.number, self.index)

    @property
    def shown_index(self) -> int:
        return self.lease.work.kind.shown_index(self.index, self.item)

    @property
    def undoes_key(self) -> str | None:
        return self.lease.work.kind.undoes_key(self.lease.work.assignment, self.item)

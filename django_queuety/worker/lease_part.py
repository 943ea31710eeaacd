"""A lease, as the coordinator keeps track of it."""

from dataclasses import dataclass

from django_queuety.engine.messages import Assignment, Branch, LeaseKey


@dataclass(slots=True, eq=False)
class LeasePart:
    """The jobs of one lease that one child has, or that wait for a child of their own."""

    assignment: Assignment
    key: LeaseKey
    pool: str
    cost: int  # Of each job. See `allotment`.
    deadline_us: int | None
    pending: set[int]  # The indexes that have not been reported yet.
    size: int = 0  # How many it had at first.
    given_us: int | None = None  # When a child got it.
    start_by_us: int | None = None  # When that child may no longer start its jobs.
    recalled: bool = False
    revoked: bool = False

    @property
    def load(self) -> int:
        return len(self.pending) * self.cost

    def is_late(self, now: int) -> bool:
        return self.start_by_us is not None and self.start_by_us < now

    def with_only(self, branches: list[Branch]) -> "LeasePart":
        indexes = {branch.index for branch in branches}
        return LeasePart(self.assignment, self.key, self.pool, self.cost, self.deadline_us, indexes, len(indexes))

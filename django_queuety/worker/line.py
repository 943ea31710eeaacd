"""Where a child's jobs wait for a slot, and where their outcomes go."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from traceback import FrameSummary
from typing import Protocol

from django_queuety.engine.messages import Outcome
from django_queuety.runner import RunningJob
from django_queuety.units import monotonic_us

Reply = Callable[[RunningJob | None, list[FrameSummary]], None]  # To an interrupt: the job, and where it is stuck.


class Outbox(Protocol):
    def add(self, job: RunningJob, outcome: Outcome) -> None: ...
    def flush(self) -> None: ...


class Line:
    """Jobs that wait for a slot. A newcomer goes ahead of what a wide step has prefetched."""

    def __init__(self) -> None:
        self._urgent: deque[RunningJob] = deque()
        self._bulk: deque[RunningJob] = deque()

    def __bool__(self) -> bool:
        return bool(self._urgent or self._bulk)

    def extend(self, jobs: list[RunningJob], *, urgent: bool) -> None:
        (self._urgent if urgent else self._bulk).extend(jobs)

    def take(self) -> RunningJob | None:
        while self._urgent or self._bulk:
            try:
                return (self._urgent or self._bulk).popleft()
            except IndexError:  # Another thread was quicker.
                pass
        return None

    def take_stale(self) -> Iterator[RunningJob]:
        now = monotonic_us()
        for jobs in (self._urgent, self._bulk):
            with suppress(IndexError):
                while jobs[0].lease.is_stale(now):
                    yield jobs.popleft()

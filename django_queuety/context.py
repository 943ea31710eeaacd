"""What a handler knows from being called: `current_job`, and the clock that it runs on."""

from contextvars import ContextVar
from typing import Protocol

from django_queuety.exceptions import QueuetyError


class JobInfo(Protocol):
    attempt: int

    @property
    def shown_index(self) -> int: ...
    @property
    def workflow_id(self) -> int: ...
    @property
    def step(self) -> str: ...
    @property
    def cancelled(self) -> bool: ...
    @property
    def idempotency_key(self) -> str: ...
    @property
    def undoes_key(self) -> str | None: ...


running: ContextVar[JobInfo] = ContextVar("django_queuety.current_job")
# The waits that `testing.drain` has skipped. What its handlers dispatch or retry must start on the same clock.
skipped_us: ContextVar[int] = ContextVar("django_queuety.skipped_us", default=0)


def _job() -> JobInfo:
    try:
        return running.get()
    except LookupError:
        raise QueuetyError("current_job is only available inside a handler, in its own thread or task.") from None


class CurrentJob:
    """The job that the calling handler runs for. It is false outside a handler."""

    def __bool__(self) -> bool:
        return running.get(None) is not None

    @property
    def workflow_id(self) -> int:
        return _job().workflow_id

    @property
    def step(self) -> str:
        """The step's name."""
        return _job().step

    @property
    def index(self) -> int:
        """The branch's index, from 0. In an undo, it is that of the branch being undone."""
        return _job().shown_index

    @property
    def attempt(self) -> int:
        """From 1, and from 1 again after `retry_workflow`."""
        return _job().attempt

    @property
    def cancelled(self) -> bool:
        """True once this attempt's result would be refused, so that a long handler can stop early."""
        return _job().cancelled

    @property
    def idempotency_key(self) -> str:
        """Globally unique, the same on every attempt, and new for each visit of a step."""
        return _job().idempotency_key

    @property
    def undoes_key(self) -> str | None:
        """In an undo, the `idempotency_key` of the job being undone. Otherwise None."""
        return _job().undoes_key


current_job = CurrentJob()

"""`django.db.connections`, as one job sees it.

A job gets a wrapper of its own for each alias that it uses, so nothing that it does to one can reach another job.
The wrapper does not connect. It borrows a connection that is already open, through a `Loan`.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import TransactionManagementError

from django_queuety import compat
from django_queuety.db.reuse import Settings


class Loan(ABC):
    """One job's use of one database."""

    def __init__(self, wrapper: BaseDatabaseWrapper) -> None:
        self.wrapper = wrapper

    @abstractmethod
    def is_unfinished(self) -> bool:
        """Whether the job has a transaction open."""

    @abstractmethod
    def pause(self) -> bool:
        """Let other jobs use the connection while this one awaits. False if the job has to keep it."""

    @abstractmethod
    def resume(self) -> None:
        """The job is about to run again, in the calling thread."""

    @abstractmethod
    def end(self) -> None:
        """Undo whatever the job has left on the connection. It does not raise."""

    @abstractmethod
    def dissolve(self) -> None:
        """Make the wrapper an ordinary one, which opens its own connection. The borrowed one is not touched."""

    def watching_transaction(self) -> AbstractContextManager[None]:
        """An atomic handler is called in this. `transactions_ended` need only count while it lasts."""
        return nullcontext()

    def transactions_ended(self) -> int:
        """A number that rises with each commit and rollback."""
        return 0

    def engine_settings(self) -> Settings:
        """The settings to restore before the engine can use its tables in the job's transaction."""
        return {}


class JobConnections:
    """The wrappers of one job. After `end()` it is ready for another."""

    __slots__ = ("_lend", "loans", "renew")

    def __init__(
        self, lend: Callable[[BaseDatabaseWrapper], Loan], renew: Callable[[str], Loan | None] = lambda alias: None
    ) -> None:
        """`lend` makes the loan for a new wrapper. `renew` may give one for an alias whose wrapper is like new."""
        self._lend = lend
        self.renew = renew
        self.loans: dict[str, Loan] = {}

    def adopt(self, alias: str, wrapper: BaseDatabaseWrapper) -> None:
        self.drop(alias)
        self.loans[alias] = self._lend(wrapper)

    def drop(self, alias: str) -> None:
        if alias in self.loans:
            self.loans[alias].end()  # Under `drain()` this runs on_commit callbacks, which still need the wrapper.
            del self.loans[alias]

    def unfinished(self) -> str | None:
        """An alias on which the job has a transaction open."""
        for alias, loan in self.loans.items():
            if loan.is_unfinished():
                return alias
        return None

    def pause(self) -> bool:
        """False if the job has to keep a connection."""
        paused = [loan.pause() for loan in self.loans.values()]
        return all(paused)

    def resume(self) -> None:
        for loan in self.loans.values():
            loan.resume()

    def end(self) -> None:
        while self.loans:
            self.drop(next(iter(self.loans)))


def left_open(alias: str) -> TransactionManagementError:
    return TransactionManagementError(
        f"It returned with a transaction still open on database {alias!r}, so the writes in it were rolled back. "
        "Commit before returning, or use `with transaction.atomic():`."
    )


def ended_by_hand() -> TransactionManagementError:
    return TransactionManagementError(
        "The handler committed or rolled back the transaction that atomic=True had opened for it. "
        "To undo a part of its writes, use an inner atomic() block."
    )


def closed_by_hand() -> TransactionManagementError:
    return TransactionManagementError(
        "The handler closed its database connection, which rolled back the transaction that atomic=True had opened "
        "for it. Leave the connection open. A fork opens its own."
    )


class _Here(threading.local):
    job: JobConnections | None = None


_here = _Here()


def current() -> JobConnections | None:
    return _here.job


def enter(job: JobConnections | None) -> None:
    """From now on the calling thread sees the wrappers of `job`. With None, it sees Django's own."""
    if job is not None and type(storage := compat.wrapper_storage()) is not _Storage:
        compat.set_wrapper_storage(_Storage(storage))
    _here.job = job


@contextmanager
def entered(job: JobConnections | None) -> Iterator[None]:
    outer = _here.job
    enter(job)
    try:
        yield
    finally:
        _here.job = outer


class _Storage:
    """Where `django.db.connections` keeps its wrappers. Every attribute is an alias."""

    def __init__(self, djangos: object) -> None:
        object.__setattr__(self, "djangos", djangos)

    def __getattribute__(self, alias: str) -> Any:
        job = _here.job
        if job is None:
            return getattr(_djangos(self), alias)
        loan = job.loans.get(alias)
        if loan is None:
            if (loan := job.renew(alias)) is None:
                raise AttributeError(alias)  # Django now makes a wrapper, and sets it.
            job.loans[alias] = loan
        return loan.wrapper

    def __setattr__(self, alias: str, wrapper: BaseDatabaseWrapper) -> None:
        if (job := _here.job) is None:
            setattr(_djangos(self), alias, wrapper)
        else:
            job.adopt(alias, wrapper)

    def __delattr__(self, alias: str) -> None:
        if (job := _here.job) is None:
            delattr(_djangos(self), alias)
        else:
            job.drop(alias)


def _djangos(storage: _Storage) -> object:
    return object.__getattribute__(storage, "djangos")

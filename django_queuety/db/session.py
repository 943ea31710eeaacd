"""What the engine asks of a database.

The engine writes each statement once, in SQL that both databases share, plus:

    :name                        a parameter
    x IN :name                   membership of a list parameter
    x IS TRUE                    a flag that a partial index is on, as one of the terms joined by AND
    NOW_US                       the database's clock
    FOR NO KEY UPDATE ...        row locks, which SQLite does without
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any, ClassVar

from django.db import Error, OperationalError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils import timezone

from django_queuety import conf

Row = tuple[Any, ...]
Params = Mapping[str, Any]
Statement = tuple[str, Any]

PARAMETER = re.compile(r"(?<![:\w]):(\w+)")
FLAG = re.compile(r"([\w.]+) IS TRUE")
MEMBERSHIP = re.compile(r" IN (:\w+)")


class Busy(OperationalError):
    """A lock was not granted in time. The transaction was rolled back, and the connection is sound."""


class Session(ABC):
    """Writes are deferred until the next query or the commit, so that they can share a round trip."""

    single_writer: ClassVar[bool]
    default_poll_interval: ClassVar[float]

    def __init__(self, connection: BaseDatabaseWrapper, *, owned: bool) -> None:
        self.connection = connection
        self.owned = owned
        self.skew_us = 0  # Added to the database's clock, by `testing.drain` alone.
        self._deferred: list[Statement] = []

    @property
    def poll_interval(self) -> float:
        return conf.get().POLL_INTERVAL or self.default_poll_interval

    @property
    def in_transaction(self) -> bool:
        """Whether the borrowed connection's owner has a transaction open. It does not connect."""
        wrapper = self.connection
        return wrapper.in_atomic_block or (wrapper.connection is not None and not wrapper.autocommit)

    def defer(self, sql: str, **params: Any) -> None:
        self._deferred.append((sql, params))

    def query(self, sql: str, **params: Any) -> list[Row]:
        self.defer(sql, **params)
        return self.flush()

    def flush(self) -> list[Row]:
        """Send what is deferred, and return the last statement's rows."""
        statements, self._deferred = self._deferred, []
        try:
            return self._send(statements) if statements else []
        except OperationalError as error:
            if self.owned and self.is_contention(error):
                raise Busy(str(error)) from error
            raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A transaction that may write. On a borrowed connection it nests in the caller's."""
        try:
            with self._own_transaction() if self.owned else transaction.atomic(self.connection.alias):
                self._begin()
                yield
                if not self.owned:
                    self.flush()
        finally:
            self._deferred = []

    @contextmanager
    def _own_transaction(self) -> Iterator[None]:
        try:
            yield
            self._commit()
        except BaseException as error:
            if self.connection.connection is not None:
                # Busy promises a sound connection, so it gives way to a rollback's own error.
                with (
                    nullcontext() if isinstance(error, Busy) else suppress(Error),
                    self.connection.wrap_database_errors,
                ):
                    self._rollback()
            raise

    def close(self) -> None:
        """An owned session connects again at its next use."""
        with suppress(Error):
            self.connection.close()

    def to_column(self, moment: datetime | None) -> str | None:
        return None if moment is None else str(self.connection.ops.adapt_datetimefield_value(moment))

    def from_column(self, moment: datetime | None) -> datetime | None:
        if moment is None or self.connection.timezone is None or timezone.is_aware(moment):
            return moment
        return timezone.make_aware(moment, self.connection.timezone)

    @abstractmethod
    def _send(self, statements: list[Statement]) -> list[Row]: ...

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _commit(self) -> None: ...

    @abstractmethod
    def _rollback(self) -> None: ...

    @abstractmethod
    def query_each(self, sql: str, names: tuple[str, ...], rows: Sequence[Row]) -> list[Row]:
        """The rows of one query, run for each tuple of integer parameters."""

    @abstractmethod
    def insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Row], **same: Any) -> None:
        """Defer inserting `rows`. `same` holds columns whose value they all share."""

    @abstractmethod
    def update(self, table: str, columns: tuple[str, ...], rows: Sequence[Row], **same: Any) -> None:
        """Defer updating `rows`, whose first column is the id."""

    @abstractmethod
    def insert_pair(self, parent: str, child: str, **params: Any) -> int | None:
        """Run `parent`, which returns an id or nothing, and `child`, which selects from `parent`, as one."""

    @abstractmethod
    def new_id(self, table: str) -> int:
        """An id for a row that this transaction will insert."""

    @abstractmethod
    def before_stamp(self) -> None:
        """Ready a handler's transaction for its last statements, which take engine locks."""

    @abstractmethod
    def notify(self, channel: str, payload: str) -> None:
        """Send a hint after the commit, where the database can."""

    @abstractmethod
    def end_transactions(self, worker: int) -> None:
        """Defer rolling back whatever that worker's connections have open, where the database can."""

    @abstractmethod
    def label(self, worker: int) -> None:
        """Mark a connection that has just been made as that worker's, for `end_transactions`."""

    def listen(self, channel: str) -> int | None:
        """Start listening. Returns the descriptor that notifications arrive on, or None if they never will."""
        return None

    def notifications(self) -> list[str]:
        return []

    @classmethod
    @abstractmethod
    def tune_for_worker(cls, connection: BaseDatabaseWrapper) -> None:
        """Adjust the settings of a connection that lives as long as a worker."""

    @classmethod
    @abstractmethod
    def is_contention(cls, error: BaseException) -> bool:
        """Whether a database error is about locks, so that the same transaction may succeed later."""

    @classmethod
    def is_outage(cls, error: BaseException) -> bool:
        """Whether a database error says that the connection is gone."""
        return False

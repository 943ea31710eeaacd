"""What the engine asks of a database. Its statements are written as `dialect` describes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any, ClassVar

from django.db import Error, OperationalError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils import timezone

from django_queuety import conf
from django_queuety.db.table import Batch, Pairs, Row, Table

Statement = tuple[str, Any]


class Busy(OperationalError):
    """A lock was not granted in time. The transaction was rolled back, and the connection is sound."""


class Answer:
    """The rows of a deferred query. They are there once it has been sent."""

    rows: list[Row]


class Session(ABC):
    """Writes are deferred until the next query or the commit, so that they can share a round trip."""

    single_writer: ClassVar[bool]
    default_poll_interval: ClassVar[float]

    def __init__(self, connection: BaseDatabaseWrapper, *, owned: bool) -> None:
        self.connection = connection
        self.owned = owned
        self.skew_us = 0  # Added to the database's clock, by `testing.drain` alone.
        self._deferred: list[Statement] = []
        self._answers: dict[int, Answer] = {}  # By their statements' places in `_deferred`.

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

    def ask(self, sql: str, **params: Any) -> Answer:
        """Defer a query, so that it shares the round trip of the next one."""
        answer = self._answers[len(self._deferred)] = Answer()
        self.defer(sql, **params)
        return answer

    def query(self, sql: str, **params: Any) -> list[Row]:
        self.defer(sql, **params)
        return self.flush()

    def flush(self) -> list[Row]:
        """Send what is deferred, and return the last statement's rows."""
        statements, answers = self._deferred, self._answers
        if not statements:
            return []
        self._deferred, self._answers = [], {}
        try:
            results = self._send(statements)
        except OperationalError as error:
            if self.owned and self.is_contention(error):
                raise Busy(str(error)) from error.__cause__  # The driver's error, which `is_contention` reads.
            raise
        for place, answer in answers.items():
            answer.rows = results[place]
        return results[-1]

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
            self._deferred, self._answers = [], {}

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
    def _send(self, statements: list[Statement]) -> list[list[Row]]:
        """Run the statements, and return the rows of each."""

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _commit(self) -> None: ...

    @abstractmethod
    def _rollback(self) -> None: ...

    @abstractmethod
    def query_each(self, sql: str, names: tuple[str, ...], rows: list[Row]) -> list[Row]:
        """The rows of one query, run for each tuple of parameters. Each parameter is an integer or a string."""

    @abstractmethod
    def insert(self, batch: Batch, **same: Any) -> None:
        """Defer inserting the rows. `same` holds the attributes whose value they all share."""

    @abstractmethod
    def update(self, batch: Batch, **same: Any) -> None:
        """Defer updating the rows, whose first attribute is the id."""

    @abstractmethod
    def insert_pairs(self, pairs: Pairs) -> dict[str, int]:
        """Insert now, all or nothing, and return each new parent's id by its identity.

        A parent that would break a unique constraint is left out, and so is its child.
        """

    def following_indexes(self) -> AbstractContextManager[None]:
        """For large batches on a borrowed connection, whose planner may believe that the tables are empty."""
        return nullcontext()

    @abstractmethod
    def reserve_ids(self, table: Table, count: int) -> None:
        """Say that this transaction may want so many new ids, so that `new_ids` needs no round trip for them."""

    @abstractmethod
    def new_ids(self, table: Table, count: int) -> list[int]:
        """Ids for rows that this transaction will insert."""

    @abstractmethod
    def before_stamp(self) -> None:
        """Ready a handler's transaction for its last statements, which take engine locks."""

    @abstractmethod
    def notify(self, channel: str, payload: str) -> None:
        """Send a hint after the commit, where the database can."""

    @abstractmethod
    def end_transactions(self, worker: int) -> None:
        """Roll back whatever that worker's connections have open, where the database can. Only an outage raises."""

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
    def make_own(cls, connection: BaseDatabaseWrapper) -> None:
        """Ready a new wrapper for an owned session. The project's settings stay as they are."""
        settings = connection.settings_dict
        connection.settings_dict = {**settings, "OPTIONS": dict(settings["OPTIONS"]), "AUTOCOMMIT": True}
        cls.tune_for_worker(connection)

    @classmethod
    @abstractmethod
    def is_contention(cls, error: BaseException) -> bool:
        """Whether a database error is about locks, so that the same transaction may succeed later."""

    @classmethod
    def is_outage(cls, error: BaseException) -> bool:
        """Whether a database error says that the connection is gone."""
        return False

    @classmethod
    @abstractmethod
    def is_refusal(cls, error: BaseException) -> bool:
        """Whether a database error is about the rows in hand, so that a transaction without them may succeed.

        An outage, a full disk, a missing table or a missing right is no refusal: it would stop any transaction.
        """

"""The three ways in which a session's statements reach PostgreSQL."""

from abc import ABC, abstractmethod
from contextlib import suppress

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import conf
from django_queuety.db.dialect import translate
from django_queuety.db.parameters import to_parameter
from django_queuety.db.poolers import Path
from django_queuety.db.reuse.base import driver_of
from django_queuety.db.session import Statement
from django_queuety.db.table import Row
from django_queuety.db.wire import COMMIT, PSYCOPG, Wire

_BEGIN: Statement = ("BEGIN ISOLATION LEVEL READ COMMITTED", {})
_LOCK_TIMEOUT_MS = 250
_STATEMENT_TIMEOUT_MS = "nullif(date_part('epoch', CAST(current_setting('statement_timeout') AS interval)), 0) * 1000"
_SETTINGS = {
    # A queue's statistics are always stale, and every engine statement has an index to follow. No join says a plain
    # "=": that lets the planner walk a whole index, which it does for a small table, and the plan outlives the
    # smallness.
    "enable_seqscan": "'off'",
    "enable_bitmapscan": "'off'",
    "enable_hashjoin": "'off'",
    "enable_mergejoin": "'off'",
    "enable_sort": "'off'",
    "jit": "'off'",
    "plan_cache_mode": "'force_generic_plan'",
    # A statement that times out is taken for a refusal of its rows, so a wait for a lock has to end well before that.
    # Each lock has the whole of `lock_timeout`, and a statement may wait for several.
    "lock_timeout": f"CAST(least({_LOCK_TIMEOUT_MS}, ceil({_STATEMENT_TIMEOUT_MS} / 4)) AS text)",
    "statement_timeout": "current_setting('statement_timeout')",  # So that a reload cannot lower it past that.
    # How long a frozen or cut-off worker can keep the locks of its transaction.
    "idle_in_transaction_session_timeout": ":patience",
    "tcp_user_timeout": ":patience",
}
# The calls stand in a condition that is never true, so that there is no row to send back.
_SET = "SELECT WHERE concat({}) IS NULL".format(
    ", ".join(f"set_config('{name}', {value}, :local)" for name, value in _SETTINGS.items())
)


class Link(ABC):
    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection

    @abstractmethod
    def send(self, statements: list[Statement]) -> list[list[Row]]:
        """Run the statements, and return the rows of each."""

    def opening(self) -> list[Statement]:
        """The first statements of a transaction."""
        wire = Wire.existing(driver_of(self.connection))
        return [(wire.transaction_label, {})] if wire and wire.transaction_label and wire.is_idle else []

    def wire(self) -> Wire:
        """It connects if it has to."""
        if self.connection.connection is None:
            self.connection.ensure_connection()
        driver = driver_of(self.connection)
        if wire := Wire.existing(driver):
            return wire
        with self.connection.wrap_database_errors:
            return Wire(driver)

    def send_on_wire(self, statements: list[Statement]) -> list[list[Row]]:
        with self.connection.wrap_database_errors:
            return self.wire().send_all(statements)

    def roll_back(self) -> None:
        if not self.wire().is_idle:
            self.send_on_wire([("ROLLBACK", {})])


class CallersLink(Link):
    """Through Django's cursors, where the project's tools see the statements."""

    def send(self, statements: list[Statement]) -> list[list[Row]]:
        results = []
        with self.connection.cursor() as cursor:
            for sql, params in statements:
                values = {name: to_parameter(value) for name, value in params.items()}
                cursor.execute(translate(sql, PSYCOPG).sql, values)
                results.append(cursor.fetchall() if cursor.rownumber is not None else [])
        return results


class StampLink(Link):
    """The end of an atomic job's transaction, in one round trip."""

    def send(self, statements: list[Statement]) -> list[list[Row]]:
        # The driver begins a transaction at its first statement, and the handler may have made none.
        begin: list[Statement] = [("BEGIN", {})] if self.wire().is_idle else []
        return self.send_on_wire(begin + statements)[len(begin) :]


class OwnLink(Link):
    """A connection of the engine's own, on which every statement runs with the engine's settings.

    They are set for the session only if the server sees this very socket. Otherwise they end with each transaction,
    so that a pooler that went unnoticed cannot hand them on. That costs about 45 µs, or 4% of the smallest tick.
    """

    def wire(self) -> Wire:
        wire = super().wire()
        if not wire.is_engines:
            if wire.path is Path.STRAIGHT:
                with self.connection.wrap_database_errors:
                    wire.send_all([_settings(local=False)])
            wire.is_engines = True
        return wire

    def opening(self) -> list[Statement]:
        if self.wire().path is Path.STRAIGHT:
            return [_BEGIN]
        return [_BEGIN, _settings(local=True), *super().opening()]

    def send(self, statements: list[Statement]) -> list[list[Row]]:
        wire = self.wire()
        if wire.path is Path.STRAIGHT or not wire.is_idle or statements[0] is _BEGIN:
            return self.send_on_wire(statements)
        opening = self.opening()
        try:
            return self.send_on_wire([*opening, *statements, COMMIT])[len(opening) : -1]
        except Error:
            with suppress(Error):  # The next statement finds out that the connection is gone.
                self.roll_back()
            raise


def _settings(*, local: bool) -> Statement:
    return _SET, {"local": local, "patience": round(max(conf.get().WORKER_TIMEOUT, 2) * 1000)}

"""Several statements in one round trip to PostgreSQL, prepared where the session is ours to keep.

It uses libpq's pipeline directly. Measured against psycopg's own pipeline, on two cores with PostgreSQL 15, that saves
only 2 to 6% of all CPU on the `fanout` and `many` benchmarks, but 40% of the CPU of an atomic job's stamp. Keep it
only while that holds.
"""

import selectors
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple

import psycopg
from psycopg.adapt import Transformer
from psycopg.errors import DuplicatePreparedStatement, InvalidSqlStatementName, error_from_result
from psycopg.pq import ConnStatus, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from django_queuety.db import hints, poolers, sqlstates
from django_queuety.db.dialect import Dialect, translate
from django_queuety.db.parameters import bind
from django_queuety.db.session import Statement
from django_queuety.db.table import Row
from django_queuety.text import summary_of

PSYCOPG = Dialect(
    parameter="%({name})s",
    members="= ANY({0})",
    flag="{0}",
    clock="CAST(date_part('epoch', statement_timestamp()) * 1000000 AS bigint)",
    lock="{0}",
)
LIBPQ = replace(PSYCOPG, parameter="${number}", percent="%")
COMMIT: Statement = ("COMMIT", {})

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Neither has a descriptor to close.


class _Command(NamedTuple):
    sql: str
    text: str  # As libpq takes it.
    values: list[bytes | None]
    formats: list[int]


class Wire:
    """It is kept on the driver's connection, because what it has prepared goes wherever that goes."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.connection = connection
        self.path = poolers.path_of(connection)
        self.direct = self.path is not poolers.Path.POOLED  # Whether it seems to have a server process to itself.
        self.is_workers = False  # Whether a worker's process holds the connection, and has labelled it.
        self.transaction_label = ""  # The statement that labels each transaction, if the session has no label.
        self.is_engines = False  # Whether the connection is the engine's own, which no handler ever uses.
        self._route = poolers.route_of(connection)
        self._pgconn = connection.pgconn
        self._loader = Transformer(connection)
        self._prepared: dict[str, bytes] = {}
        self._selectors: dict[int, selectors.BaseSelector] = {}  # By the events that each waits for.
        connection.queuety_wire = self  # type: ignore[attr-defined]

    @staticmethod
    def existing(connection: psycopg.Connection[Any] | None) -> "Wire | None":
        return getattr(connection, "queuety_wire", None)

    @property
    def is_idle(self) -> bool:
        """Whether it is connected, and in no transaction."""
        return self._pgconn.transaction_status == TransactionStatus.IDLE

    def notifications(self) -> list[str]:
        """The payloads that others have sent since the last call. It does not wait."""
        pgconn = self._pgconn
        pgconn.consume_input()
        return [found.extra.decode() for found in iter(pgconn.notifies, None) if found.be_pid != pgconn.backend_pid]

    def send_all(self, statements: list[Statement]) -> list[list[Row]]:
        """Run the statements, and return the rows of each. After an error, the rest are not run.

        Only hints may follow `COMMIT`. Their error is logged, because to raise it would say that nothing was committed.
        """
        commands = [_command(sql, params) for sql, params in statements]
        results: list[PGresult] = []
        try:
            self._exchange(commands, results)
        except BaseException as error:
            self.connection.close()  # Nobody could make sense of a half-read pipeline.
            # The server's last words say more than libpq's.
            if isinstance(error, psycopg.Error) and (failure := _first_failure(results)):
                raise psycopg.OperationalError(str(failure.error)) from error
            raise
        if failure := _first_failure(results):
            self._handle(failure.error, is_committed=COMMIT in statements[: failure.place])
        return [self._load(result) if result.ntuples else [] for result in results[: len(statements)]]

    def _handle(self, error: psycopg.Error, *, is_committed: bool) -> None:
        if isinstance(error, InvalidSqlStatementName | DuplicatePreparedStatement):
            # The session is not the one that it was, so it is as good as lost. The next connection knows better.
            self._route.loses_statements = True
            if self.is_engines:  # No handler can have dropped the statement.
                self._route.is_pooled = True
            self.connection.close()
            raise psycopg.OperationalError(f"Something shares or resets the session, as a pooler does: {error}")
        if not is_committed or sqlstates.is_outage(error):
            raise error
        hints.report_miss(summary_of(error))

    def _may_prepare(self) -> bool:
        """Nothing is prepared on a connection that goes back to the project, as after `drain()`."""
        is_ours = self.direct and (self.is_engines or self.is_workers)
        # A driver that prepares statements of its own drops everyone's at each rollback.
        has_rival = self.connection.prepare_threshold is not None
        return is_ours and not has_rival and not self._route.loses_statements

    def _load(self, result: PGresult) -> list[Row]:
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)
        return rows

    def _exchange(self, commands: list[_Command], results: list[PGresult]) -> None:
        """Add each command's result to `results`, and then the error of the commit that ends a pipeline, if any."""
        pgconn, prepares = self._pgconn, self._may_prepare()
        pgconn.enter_pipeline_mode()
        handles: dict[str, bytes] = {}  # Of the statements that this pipeline prepares.
        for sql, text, values, formats in commands:
            if prepares and values:
                handle = self._prepared.get(sql) or handles.get(sql)
                if handle is None:
                    handle = handles[sql] = _name_for(text)
                    pgconn.send_prepare(handle, text.encode())
                pgconn.send_query_prepared(handle, values, formats)
            else:
                pgconn.send_query_params(text.encode(), values, None, formats)
        pgconn.pipeline_sync()
        while pgconn.flush():
            self._wait(writing=True)

        for command in commands:
            result = self._next_result()
            if handle := handles.pop(command.sql, None):
                preparation, execution = result, self._next_result()
                if preparation.status == ExecStatus.COMMAND_OK:
                    self._prepared[command.sql], result = handle, execution
            results.append(result)
        while (result := self._next_result()).status != ExecStatus.PIPELINE_SYNC:
            results.append(result)
            if pgconn.status == ConnStatus.BAD:
                raise psycopg.OperationalError(pgconn.get_error_message())
        pgconn.exit_pipeline_mode()

    def _next_result(self) -> PGresult:
        for _ in range(2):  # A None parts each command's result from the next.
            while self._pgconn.is_busy():
                self._wait()
            if (result := self._pgconn.get_result()) is not None:
                return result
        raise psycopg.OperationalError(self._pgconn.get_error_message())

    def _wait(self, *, writing: bool = False) -> None:
        """In Python, so that a signal's handler runs even if the server never answers."""
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if writing else 0)
        if events not in self._selectors:
            self._selectors[events] = _Selector()
            self._selectors[events].register(self._pgconn.socket, events)
        self._selectors[events].select()
        self._pgconn.consume_input()


class _Failure(NamedTuple):
    place: int
    error: psycopg.Error


def _first_failure(results: list[PGresult]) -> _Failure | None:
    for place, result in enumerate(results):
        if result.status == ExecStatus.FATAL_ERROR:
            return _Failure(place, error_from_result(result))
    return None


def _command(sql: str, params: dict[str, Any]) -> _Command:
    text, names = translate(sql, LIBPQ)
    return _Command(sql, text, *bind([params[name] for name in names]))


def _name_for(text: str) -> bytes:
    """A name means one statement everywhere, so that no session, whoever has used it, can run another in its place."""
    return f"queuety_{sha256(text.encode()).hexdigest()[:24]}".encode()

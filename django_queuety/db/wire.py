"""Several statements in one round trip to PostgreSQL, prepared where the session is ours to keep.

It uses libpq's pipeline directly: psycopg's cursors would cost more than the engine's statements do.
"""

import json
import selectors
import struct
from dataclasses import replace
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from django_queuety.db.dialect import Dialect, translate
from django_queuety.db.session import Statement
from django_queuety.db.table import Row

PSYCOPG = Dialect(
    parameter="%({name})s",
    members="= ANY({0})",
    flag="{0}",
    clock="CAST(date_part('epoch', statement_timestamp()) * 1000000 AS bigint)",
    lock="{0}",
)
LIBPQ = replace(PSYCOPG, parameter="${number}", percent="%")

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Neither costs a system call to set up.
_TEXT_OID = 25
_array_header = struct.Struct("!5i").pack  # Dimensions, has nulls, element type, length, lower bound.
_length = struct.Struct("!i").pack
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def to_parameter(value: Any) -> Any:
    """A list of integers or flags as an array's text, which takes the type of its place. Others stay as they are."""
    if type(value) is list and not isinstance(next((part for part in value if part is not None), None), str):
        return f"{{{_dumps(value)[1:-1]}}}"
    return value


def _text_array(values: list[str | None]) -> bytes:
    """In binary, so that neither side has to escape or scan users' data."""
    parts = [_array_header(1, 1, _TEXT_OID, len(values), 1)]
    for value in values:
        data = b"" if value is None else value.encode()
        parts += _length(-1 if value is None else len(data)), data
    return b"".join(parts)


def _error(result: PGresult) -> psycopg.Error:
    """With no state, the error is libpq's own: the connection is gone."""
    state = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()
    try:
        kind = psycopg.errors.lookup(state)
    except KeyError:
        kind = psycopg.OperationalError
    return kind(result.get_error_message())


class Wire:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.connection = connection
        self.transaction_tag = ""  # Behind a pooler: the label that each of its transactions is to get.
        self._pgconn = connection.pgconn
        self._loader = Transformer(connection)
        self._prepared: dict[str, bytes] = {}
        # A pooler reports a process id of its own making. Behind one, nothing may outlast a transaction.
        self.direct = False
        self.direct = self.send([("SELECT pg_backend_pid()", {})]) == [(connection.info.backend_pid,)]

    @property
    def is_idle(self) -> bool:
        """Whether it is connected, and in no transaction."""
        return self._pgconn.transaction_status == TransactionStatus.IDLE

    def notifications(self) -> list[str]:
        """The payloads that others have sent since the last call. It does not wait."""
        pgconn = self._pgconn
        pgconn.consume_input()
        return [found.extra.decode() for found in iter(pgconn.notifies, None) if found.be_pid != pgconn.backend_pid]

    def send(self, statements: list[Statement]) -> list[Row]:
        """Run the statements, and return the last one's rows."""
        return self.send_all(statements)[-1]

    def send_all(self, statements: list[Statement]) -> list[list[Row]]:
        """Run the statements, and return the rows of each. After an error, the rest are not run."""
        opening: list[Statement] = [("BEGIN", {})] if not self.connection.autocommit and self.is_idle else []
        try:
            results = self._exchange(opening + statements)
        except BaseException:
            self.connection.close()  # Nobody could make sense of a half-read pipeline.
            raise
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise _error(result)
        return [self._load(result) if result.ntuples else [] for result in results[len(opening) :]]

    def _load(self, result: PGresult) -> list[Row]:
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)
        return rows

    def _exchange(self, statements: list[Statement]) -> list[PGresult]:
        pgconn = self._pgconn
        pgconn.enter_pipeline_mode()
        commands: list[str | None] = []  # For each result to come, the statement that it prepares.
        # A driver that prepares statements of its own drops everyone's at each rollback.
        prepares = self.direct and self.connection.prepare_threshold is None
        handles: dict[str, bytes] = {}
        for sql, params in statements:
            text, names = translate(sql, LIBPQ)
            values, formats = _bind([params[name] for name in names])
            if prepares and names:
                handle = self._prepared.get(sql) or handles.get(sql)
                if handle is None:
                    handle = handles[sql] = f"queuety_{len(self._prepared) + len(handles)}".encode()
                    pgconn.send_prepare(handle, text.encode())
                    commands.append(sql)
                pgconn.send_query_prepared(handle, values, formats)
            else:
                pgconn.send_query_params(text.encode(), values, None, formats)
            commands.append(None)
        pgconn.pipeline_sync()
        while pgconn.flush():
            self._wait(writing=True)

        results = []
        for prepared in commands:
            result = self._next_result()
            if prepared and result.status == ExecStatus.COMMAND_OK:
                self._prepared[prepared] = handles[prepared]
            else:
                results.append(result)
        self._next_result()  # The pipeline's end.
        pgconn.exit_pipeline_mode()
        return results

    def _next_result(self) -> PGresult:
        for _ in range(2):  # A None parts each command's result from the next.
            while self._pgconn.is_busy():
                self._wait()
            if (result := self._pgconn.get_result()) is not None:
                return result
        raise psycopg.OperationalError(self._pgconn.get_error_message())

    def _wait(self, *, writing: bool = False) -> None:
        """In Python, so that a signal's handler runs even if the server never answers."""
        with _Selector() as selector:
            selector.register(self._pgconn.socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if writing else 0))
            selector.select()
        self._pgconn.consume_input()


def _bind(params: list[Any]) -> tuple[list[bytes | None], list[int]]:
    values: list[bytes | None] = []
    formats = [Format.TEXT.value] * len(params)
    for value in params:
        if type(value) is list and type(value := to_parameter(value)) is list:
            formats[len(values)] = Format.BINARY.value
            values.append(_text_array(value))
        else:
            values.append(None if value is None else str(value).encode())
    return values, formats

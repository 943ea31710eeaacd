"""Several statements in one round trip to PostgreSQL, prepared where the session is ours to keep."""

import selectors
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, Escaping, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from django_queuety.db.session import MEMBERSHIP, PARAMETER, Row, Statement

_NOW_US = "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS bigint)"
_MESSAGE_BYTES = 32 * 1024 * 1024
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Neither costs a system call to set up.


@lru_cache(maxsize=256)
def translate(sql: str) -> str:
    """The engine's SQL as PostgreSQL's, with `%(name)s` parameters."""
    return PARAMETER.sub(r"%(\1)s", MEMBERSHIP.sub(r" = ANY(\1)", sql)).replace("NOW_US", _NOW_US)


def to_array(values: list[Any]) -> str:
    """A list of integers or strings as an array's text, which takes the type of what it is compared with."""
    if values and isinstance(values[0], str):
        values = ['"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"' for value in values]
    return "{" + ",".join(map(str, values)) + "}"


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
        self._pgconn = connection.pgconn
        self._loader = Transformer(connection)
        self._escape = Escaping(connection.pgconn).escape_literal
        self._prepared: dict[str, tuple[bytes, list[str]]] = {}
        # A pooler reports a process id of its own making. Behind one, nothing may outlast a transaction.
        self.direct = self._execute([b"SELECT pg_backend_pid()"]) == [(connection.info.backend_pid,)]

    @property
    def is_idle(self) -> bool:
        """Whether it is connected, and in no transaction."""
        return self._pgconn.transaction_status == TransactionStatus.IDLE

    def send(self, statements: list[Statement]) -> list[Row]:
        rows: list[Row] = []
        for message in self._messages(statements):
            rows = self._execute(message)
        return rows

    def _messages(self, statements: list[Statement]) -> Iterator[list[bytes]]:
        message: list[bytes] = []
        size = 0
        for sql, params in statements:
            if size > _MESSAGE_BYTES:
                yield message
                message, size = [], 0
            message.append(self._render(sql, params))
            size += len(message[-1])
        yield message

    def notifications(self) -> list[str]:
        """The payloads that others have sent since the last call. It does not wait."""
        pgconn = self._pgconn
        pgconn.consume_input()
        return [found.extra.decode() for found in iter(pgconn.notifies, None) if found.be_pid != pgconn.backend_pid]

    def _execute(self, message: list[bytes]) -> list[Row]:
        """On libpq itself: a cursor would prepare to read each result, and only the last has rows worth reading."""
        pgconn = self._pgconn
        if not self.connection.autocommit and self.is_idle:
            message = [b"BEGIN", *message]
        pgconn.send_query(b";".join(message))
        while pgconn.flush():
            self._wait(writing=True)
        results = []
        while True:
            while pgconn.is_busy():
                self._wait()
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise _error(result)
        if not results[-1].ntuples:
            return []
        self._loader.set_pgresult(results[-1])
        return self._loader.load_rows(0, results[-1].ntuples, tuple)

    def _wait(self, *, writing: bool = False) -> None:
        """In Python, so that a signal's handler runs even if the server never answers."""
        with _Selector() as selector:
            selector.register(self._pgconn.socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if writing else 0))
            selector.select()
        self._pgconn.consume_input()

    def _render(self, sql: str, params: dict[str, Any]) -> bytes:
        if not params:
            return translate(sql).encode()
        # A driver that prepares statements of its own drops everyone's at each rollback.
        if not self.direct or self.connection.prepare_threshold is not None:
            return translate(sql).encode() % {name.encode(): self._literal(value) for name, value in params.items()}
        call, names = self._prepared.get(sql) or self._prepare(sql)
        return call % tuple(self._literal(params[name]) for name in names)

    def _prepare(self, sql: str) -> tuple[bytes, list[str]]:
        names = list(dict.fromkeys(PARAMETER.findall(sql)))
        handle = f"queuety_{len(self._prepared)}"
        body = translate(sql) % {name: f"${number}" for number, name in enumerate(names, 1)}
        self._execute([f"PREPARE {handle} AS {body}".encode()])
        self._prepared[sql] = f"EXECUTE {handle}({','.join(['%b'] * len(names))})".encode(), names
        return self._prepared[sql]

    def _literal(self, value: Any) -> bytes:
        if value is None:
            return b"NULL"
        if isinstance(value, int):
            return str(value).encode()
        return self._escape((to_array(value) if isinstance(value, list) else value).encode())

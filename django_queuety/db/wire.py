"""Several statements in one round trip to PostgreSQL, prepared where the session is ours to keep."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.pq import Escaping

from django_queuety.db.session import MEMBERSHIP, PARAMETER, Row, Statement

_NOW_US = "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS bigint)"
_MESSAGE_BYTES = 32 * 1024 * 1024


@lru_cache(maxsize=256)
def translate(sql: str) -> str:
    """The engine's SQL as PostgreSQL's, with `%(name)s` parameters."""
    return PARAMETER.sub(r"%(\1)s", MEMBERSHIP.sub(r" = ANY(\1)", sql)).replace("NOW_US", _NOW_US)


def to_array(values: list[Any]) -> str:
    """A list of integers or strings as an array's text, which takes the type of what it is compared with."""
    if values and isinstance(values[0], str):
        values = ['"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"' for value in values]
    return "{" + ",".join(map(str, values)) + "}"


class Wire:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.connection = connection
        self._cursor = psycopg.ClientCursor(connection)
        self._escape = Escaping(connection.pgconn).escape_literal
        self._prepared: dict[str, tuple[bytes, list[str]]] = {}
        # A pooler reports a process id of its own making. Behind one, nothing may outlast a transaction.
        self.direct = self._execute([b"SELECT pg_backend_pid()"]) == [(connection.info.backend_pid,)]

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

    def _execute(self, message: list[bytes]) -> list[Row]:
        cursor = self._cursor.execute(b";".join(message))
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.rownumber is not None else []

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

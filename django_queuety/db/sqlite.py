"""SQLite: one writer at a time, and statements that cost no round trip."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety.db.session import FLAG, MEMBERSHIP, PARAMETER, Row, Session, Statement

_NOW_US = "(CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000)"
_HANDLER_BUSY_SECONDS = 600
_OWN_BUSY_MS = 1000  # A worker's bookkeeping comes back to its children this often while it waits.


@lru_cache(maxsize=256)
def _translate(sql: str) -> str:
    sql = PARAMETER.sub(r"%(\1)s", MEMBERSHIP.sub(r" IN (SELECT value FROM json_each(\1))", sql))
    # A partial index is used only if a term matches its condition, which Django's versions spell in two ways.
    sql = FLAG.sub(r"\1 AND \1 = 1", sql)
    for clause in (" SKIP LOCKED", " FOR NO KEY UPDATE OF w, s", " FOR NO KEY UPDATE"):
        sql = sql.replace(clause, "")
    return sql.replace("NOW_US", _NOW_US)


def begin_immediately(connection: BaseDatabaseWrapper) -> None:
    """Make `atomic()` wait for the write lock, unless the project chose a transaction mode.

    SQLite's default fails at once with "database is locked" when a transaction that has read
    goes on to write while another connection, such as a worker's, is writing.
    """
    if "transaction_mode" not in connection.settings_dict["OPTIONS"]:
        connection.transaction_mode = "IMMEDIATE"  # type: ignore[attr-defined]


class SQLiteSession(Session):
    single_writer = True
    default_poll_interval = 0.05

    _last_ids: dict[str, int]

    def _cursor(self) -> Any:
        if not self.owned:
            return self.connection.cursor()
        if self.connection.connection is None:
            with self.connection.cursor() as cursor:
                cursor.execute(f"PRAGMA busy_timeout = {_OWN_BUSY_MS}")
                cursor.execute("PRAGMA cache_size = -16000")
        return closing(self.connection.create_cursor())  # Without the query log that DEBUG keeps.

    def _send(self, statements: list[Statement]) -> list[Row]:
        with self.connection.wrap_database_errors, self._cursor() as cursor:
            for sql, params in statements:
                if isinstance(params, dict):
                    values = {name: json.dumps(v) if type(v) is list else v for name, v in params.items()}
                    cursor.execute(_translate(sql), values)
                else:
                    cursor.executemany(sql, params)
            return cursor.fetchall()  # type: ignore[no-any-return]

    def _begin(self) -> None:
        self._last_ids = {}
        # The write lock must come before the first read, whatever mode the caller's transaction began in.
        self.defer(
            "BEGIN IMMEDIATE" if self.owned else "UPDATE django_queuety_workflow SET visits = visits WHERE id = 0"
        )

    def _commit(self) -> None:
        self.query("COMMIT")

    def _rollback(self) -> None:
        self.connection.connection.rollback()

    def query_each(self, sql: str, names: tuple[str, ...], rows: Sequence[Row]) -> list[Row]:
        return [found for row in rows for found in self.query(sql, **dict(zip(names, row, strict=True)))]

    def insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Row], **same: Any) -> None:
        names = ", ".join(f'"{name}"' for name in (*columns, *same))
        marks = ", ".join(["%s"] * (len(columns) + len(same)))
        shared = tuple(same.values())
        self._deferred.append((f"INSERT INTO {table} ({names}) VALUES ({marks})", [row + shared for row in rows]))

    def update(self, table: str, columns: tuple[str, ...], rows: Sequence[Row], **same: Any) -> None:
        changes = ", ".join(f'"{name}" = %s' for name in (*columns[1:], *same))
        shared = tuple(same.values())
        values = [row[1:] + shared + row[:1] for row in rows]
        self._deferred.append((f"UPDATE {table} SET {changes} WHERE id = %s", values))

    def insert_pair(self, parent: str, child: str, **params: Any) -> int | None:
        with self.transaction():
            for (parent_id,) in self.query(parent, **params):
                self.defer(f"WITH parent (id) AS (SELECT :parent_id) {child}", parent_id=parent_id, **params)
                return int(parent_id)
        return None

    def new_id(self, table: str) -> int:
        if table not in self._last_ids:
            # Not sqlite_sequence alone: flushing a test database resets it.
            [(self._last_ids[table],)] = self.query(
                f"SELECT max(coalesce((SELECT max(id) FROM {table}), 0),"
                " coalesce((SELECT seq FROM sqlite_sequence WHERE name = :table), 0))",
                table=table,
            )
        self._last_ids[table] += 1
        return self._last_ids[table]

    def before_stamp(self) -> None:
        """The handler's transaction already holds the only lock there is."""

    def notify(self, channel: str, payload: str) -> None:
        """Workers poll instead."""

    def end_transactions(self, worker: int) -> None:
        """Only a process's death releases its lock."""

    def label(self, worker: int) -> None:
        """Connections have no names."""

    @classmethod
    def tune_for_worker(cls, connection: BaseDatabaseWrapper) -> None:
        connection.settings_dict["OPTIONS"].setdefault("timeout", _HANDLER_BUSY_SECONDS)

    @classmethod
    def is_contention(cls, error: BaseException) -> bool:
        return getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)

"""SQLite: one writer at a time, and statements that cost no round trip.

Every project loads this module, so it must not import sqlite3, which some builds of Python lack.
"""

import json
from contextlib import closing, nullcontext
from functools import lru_cache
from typing import Any

from django.db import DataError, IntegrityError, OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety.db.dialect import Dialect, translate
from django_queuety.db.session import Session, Statement
from django_queuety.db.table import Batch, Pairs, Row, Table

SQLITE = Dialect(
    parameter="%({name})s",
    members="IN (SELECT value FROM json_each({0}))",
    # A partial index is used only if a term matches its condition, which Django's versions spell in two ways.
    flag="{0} AND {0} = 1",
    clock="(CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000)",
    lock="",  # A transaction already holds the only lock there is.
)

_CONTENTION = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")  # The last is a lost race for a WAL's lock.
_HANDLER_BUSY_SECONDS = 600
_OWN_BUSY_MS = 1000  # A worker's bookkeeping comes back to its children this often while it waits.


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

    _last_ids: dict[Table, int]

    def _cursor(self) -> Any:
        if not self.owned:
            return self.connection.cursor()
        if self.connection.connection is None:
            with self.connection.cursor() as cursor:
                cursor.execute(f"PRAGMA busy_timeout = {_OWN_BUSY_MS}")
                cursor.execute("PRAGMA cache_size = -16000")
        return closing(self.connection.create_cursor())  # Without the query log that DEBUG keeps.

    def _send(self, statements: list[Statement]) -> list[list[Row]]:
        results = []
        with self.connection.wrap_database_errors, self._cursor() as cursor:
            for sql, params in statements:
                if isinstance(params, dict):
                    values = {name: json.dumps(v) if type(v) is list else v for name, v in params.items()}
                    cursor.execute(translate(sql, SQLITE).sql, values)
                else:
                    cursor.executemany(sql, params)
                results.append(self._fetch(cursor))
        return results

    def _fetch(self, cursor: Any) -> list[Row]:
        """SQLite stores any bytes as text. One value that is not UTF-8 must not hide every other run's rows."""
        rows: list[Row] = []
        try:
            with self.connection.wrap_database_errors:
                rows.extend(cursor)
        except OperationalError as error:
            if "Could not decode" not in str(error):
                raise
            driver = self.connection.connection
            strict, driver.text_factory = driver.text_factory, _decode_or_mark
            try:
                rows.extend(cursor)  # It is still at the row that it could not read.
            finally:
                driver.text_factory = strict
        return rows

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

    def query_each(self, sql: str, names: tuple[str, ...], rows: list[Row]) -> list[Row]:
        return [found for row in rows for found in self.query(sql, **dict(zip(names, row, strict=True)))]

    def insert(self, batch: Batch, **same: Any) -> None:
        shared = tuple(same.values())
        sql = _insert_sql(batch.table, (*batch.attributes, *same))
        self._deferred.append((sql, [row + shared for row in batch.rows]))

    def update(self, batch: Batch, **same: Any) -> None:
        shared = tuple(same.values())
        sql = _update_sql(batch.table, (*batch.attributes[1:], *same))
        self._deferred.append((sql, [row[1:] + shared + row[:1] for row in batch.rows]))

    def insert_pairs(self, pairs: Pairs) -> dict[str, int]:
        parents, children = pairs.parents, pairs.children
        ids, rows = {}, []
        with nullcontext() if self.owned else self.transaction():  # An owned session is in one already.
            [(now,)] = self.query("SELECT NOW_US")
            moments = children.table.moments if pairs.from_now else frozenset()
            for parent, child in zip(parents.rows, children.rows, strict=True):
                values = dict(zip(parents.attributes, parent, strict=True))
                for (parent_id,) in self.query(_insert_new_sql(parents.table, parents.attributes), **values):
                    ids[values[pairs.identity]] = parent_id
                    named = zip(children.attributes, child, strict=True)
                    shifted = (now + value if name in moments and value is not None else value for name, value in named)
                    rows.append((*shifted, parent_id))
            self.insert(Batch(children.table, (*children.attributes, pairs.link), rows))
        return ids

    def reserve_ids(self, table: Table, count: int) -> None:
        """Asking costs no round trip."""

    def new_ids(self, table: Table, count: int) -> list[int]:
        if table not in self._last_ids:
            # Not sqlite_sequence alone: flushing a test database resets it.
            [(self._last_ids[table],)] = self.query(
                f"SELECT max(coalesce((SELECT max(id) FROM {table}), 0),"
                " coalesce((SELECT seq FROM sqlite_sequence WHERE name = :table), 0))",
                table=table.name,
            )
        first = self._last_ids[table] + 1
        self._last_ids[table] += count
        return list(range(first, first + count))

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
        return getattr(error.__cause__, "sqlite_errorname", "").startswith(_CONTENTION)

    @classmethod
    def is_refusal(cls, error: BaseException) -> bool:
        return isinstance(error, IntegrityError | DataError)


def _decode_or_mark(data: bytes) -> str:
    """The mark makes damaged JSON unreadable, so that its run fails and no handler is given a guess."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"(not UTF-8) {data.decode(errors='backslashreplace')}"


@lru_cache(maxsize=256)
def _insert_sql(table: Table, attributes: tuple[str, ...]) -> str:
    return f"INSERT INTO {table} ({table.columns(attributes)}) VALUES ({', '.join(['%s'] * len(attributes))})"


@lru_cache(maxsize=16)
def _insert_new_sql(table: Table, attributes: tuple[str, ...]) -> str:
    marks = ", ".join(f":{name}" for name in attributes)
    return f"INSERT INTO {table} ({table.columns(attributes)}) VALUES ({marks}) ON CONFLICT DO NOTHING RETURNING id"


@lru_cache(maxsize=256)
def _update_sql(table: Table, attributes: tuple[str, ...]) -> str:
    return f"UPDATE {table} SET {', '.join(f'{table.column(name)} = %s' for name in attributes)} WHERE id = %s"

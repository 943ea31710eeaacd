"""PostgreSQL: set-based writes, with a batch of rows as one array for each column."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import compat
from django_queuety.db import arrays, hints, labels, sqlstates, unpooled
from django_queuety.db.links import CallersLink, Link, OwnLink, StampLink
from django_queuety.db.reuse.base import driver_of
from django_queuety.db.reuse.postgresql import swap_settings
from django_queuety.db.session import Answer, Session, Statement
from django_queuety.db.table import Batch, Pairs, Row, Table
from django_queuety.db.wire import COMMIT

_NEW_IDS = "SELECT nextval((SELECT pg_get_serial_sequence('{table}', 'id'))) FROM generate_series(1, :count)"
_BATCH_CHARACTERS = 64 * 1024 * 1024  # Well within the gigabyte that one message can hold.


class PostgreSQLSession(Session):
    single_writer = False
    default_poll_interval = 1.0

    def __init__(self, connection: BaseDatabaseWrapper, *, owned: bool) -> None:
        super().__init__(connection, owned=owned)
        self._link: Link = OwnLink(connection) if owned else CallersLink(connection)
        self._hints: list[Statement] = []
        self._reserved: dict[Table, Answer] = {}

    def _send(self, statements: list[Statement]) -> list[list[Row]]:
        return self._link.send(statements)

    def _begin(self) -> None:
        # A flush, a restore or a crash can turn a sequence back, so no id is kept from an earlier transaction.
        self._reserved, self._hints = {}, []
        self._deferred += self._link.opening()

    def _commit(self) -> None:
        # A transaction that notifies holds a cluster-wide lock through its commit, so hints follow it.
        self._deferred += [COMMIT, *self._hints]
        self.flush()

    def _rollback(self) -> None:
        self._link.roll_back()

    def query_each(self, sql: str, names: tuple[str, ...], rows: list[Row]) -> list[Row]:
        if not rows:
            return []
        return self.query(arrays.each_sql(sql, names, tuple(map(type, rows[0]))), **arrays.transpose(names, rows))

    def insert(self, batch: Batch, **same: Any) -> None:
        self._write(arrays.insert_sql, batch, same)

    def update(self, batch: Batch, **same: Any) -> None:
        self._write(arrays.update_sql, batch, same)

    def _write(self, to_sql: Callable[[arrays.Shape], str], batch: Batch, same: dict[str, Any]) -> None:
        shape, params = arrays.shape_of(batch, same)
        texts = (params[name] for name in shape.arrays if name in batch.table.texts)
        if sum(sum(map(len, filter(None, values))) for values in texts) <= _BATCH_CHARACTERS:
            self._deferred.append((to_sql(shape), params))
            return
        half = len(batch.rows) // 2
        for rows in (batch.rows[:half], batch.rows[half:]):
            self._write(to_sql, batch._replace(rows=rows), same)

    def insert_pairs(self, pairs: Pairs) -> dict[str, int]:
        sql, params = arrays.pairs_statement(pairs)
        return dict(self.query(sql, **params))

    @contextmanager
    def following_indexes(self) -> Iterator[None]:
        self.connection.ensure_connection()
        driver = driver_of(self.connection)
        earlier = swap_settings(driver, {"enable_seqscan": "off"})
        try:
            yield
        finally:
            with suppress(Error, psycopg.Error):  # A transaction that has failed takes the setting with it.
                swap_settings(driver, earlier)

    def reserve_ids(self, table: Table, count: int) -> None:
        self._reserved[table] = self.ask(_NEW_IDS.format(table=table), count=count)

    def new_ids(self, table: Table, count: int) -> list[int]:
        spare = self._reserved[table].rows if table in self._reserved else []
        if len(spare) < count:
            spare += self.query(_NEW_IDS.format(table=table), count=count - len(spare))
        ids = [new_id for (new_id,) in spare[:count]]
        del spare[:count]
        return ids

    def before_stamp(self) -> None:
        # Deferred foreign keys would otherwise wait for users' rows at the commit, under the engine's locks.
        if compat.savepoints(self.connection):
            self.connection.check_constraints()  # A test's transaction goes on, so no setting may stay behind.
        else:
            self._link = StampLink(self.connection)
            self.defer("SET CONSTRAINTS ALL IMMEDIATE")
            self.defer("SET LOCAL enable_seqscan = off")
            self.defer("SET LOCAL idle_in_transaction_session_timeout = 2000")

    def notify(self, channel: str, payload: str) -> None:
        if self.owned:
            self._hints.append(hints.statement(channel, payload))
        elif self.in_transaction and not self.connection.in_atomic_block:
            hints.CallersHint(self.connection, channel, payload).send_with_commit()
        else:
            hints.CallersHint(self.connection, channel, payload).send_after_commit()

    def listen(self, channel: str) -> int | None:
        wire = self._link.wire()
        if not wire.direct:
            return None
        self._link.send_on_wire([(f"LISTEN {channel}", {})])
        return wire.connection.fileno()

    def notifications(self) -> list[str]:
        with self.connection.wrap_database_errors:
            return self._link.wire().notifications()

    def end_transactions(self, worker: int) -> None:
        labels.end_transactions(self, worker)

    def label(self, worker: int) -> None:
        with self.connection.wrap_database_errors:
            labels.apply(self._link.wire(), worker)

    @classmethod
    def tune_for_worker(cls, connection: BaseDatabaseWrapper) -> None:
        options = connection.settings_dict["OPTIONS"]
        options.pop("pool", None)  # A worker bounds its connections itself, and keeps them.
        for name, value in unpooled.NETWORK_LIMITS.items():
            options.setdefault(name, value)

    @classmethod
    def make_own(cls, connection: BaseDatabaseWrapper) -> None:
        project_settings = connection.settings_dict
        super().make_own(connection)
        unpooled.keep_out_of_pools(connection, project_settings)

    @classmethod
    def is_contention(cls, error: BaseException) -> bool:
        return sqlstates.is_contention(error.__cause__)

    @classmethod
    def is_outage(cls, error: BaseException) -> bool:
        return sqlstates.is_outage(error.__cause__)

    @classmethod
    def is_refusal(cls, error: BaseException) -> bool:
        return sqlstates.is_refusal(error.__cause__)

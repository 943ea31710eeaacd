"""PostgreSQL: set-based writes, with a batch of rows as one array for each column."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import psycopg
from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import conf
from django_queuety.db import arrays
from django_queuety.db.dialect import translate
from django_queuety.db.session import Answer, Session, Statement
from django_queuety.db.table import Batch, Pairs, Row, Table
from django_queuety.db.wire import PSYCOPG, Wire, to_parameter
from django_queuety.units import monotonic_us
from django_queuety.vocabulary import READY_GAP_US, WORK_READY

# A queue's statistics are always stale, and every engine statement has an index to follow. No join says a plain
# "=": that lets the planner walk a whole index, which it does for a small table, and the plan outlives the smallness.
_PLANNER = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "enable_sort": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
# A cut network must show as an error within seconds, not after the kernel's two hours.
_LIBPQ = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
}
_NEW_IDS = "SELECT nextval((SELECT pg_get_serial_sequence('{table}', 'id'))) FROM generate_series(1, :count)"
# By SQLSTATE: bad data, a constraint, a trigger, a value that is too large, `statement_timeout`, and a damaged row.
_REFUSALS = ("22", "23", "09", "27", "P0", "54", "53200", "57014", "XX")
_LABEL = (
    "SELECT set_config('application_name', ltrim(left(current_setting('application_name'), 40) || ' ' || :tag), :local)"
)
_BATCH_CHARACTERS = 64 * 1024 * 1024  # Well within the gigabyte that one message can hold.


def _tag(worker: int) -> str:
    return f"queuety-{worker:012x}"


@dataclass(frozen=True)
class _Notification:
    connection: BaseDatabaseWrapper
    channel: str
    payload: str
    last_ready_us: ClassVar[int] = -READY_GAP_US

    def send_after_commit(self) -> None:
        if self.payload == WORK_READY:
            now = monotonic_us()
            if now - self.last_ready_us < READY_GAP_US:
                return
            _Notification.last_ready_us = now
        self.send()

    def send(self) -> None:
        with self.connection.cursor() as cursor:
            cursor.execute("SELECT pg_notify(%s, %s)", [self.channel, self.payload])


class PostgreSQLSession(Session):
    single_writer = False
    default_poll_interval = 1.0

    def __init__(self, connection: BaseDatabaseWrapper, *, owned: bool) -> None:
        super().__init__(connection, owned=owned)
        self._on_wire = owned  # A caller's statements go through Django, where its tools see them.
        self._last_wire: Wire | None = None
        self._hints: list[Statement] = []
        self._reserved: dict[Table, Answer] = {}

    def _wire(self) -> Wire:
        wrapper: Any = self.connection
        if wrapper.connection is None:
            wrapper.ensure_connection()
        # Kept on the driver's connection, because its prepared statements go with it through a pool.
        wire: Wire | None = getattr(wrapper.connection, "queuety_wire", None)
        if wire is None:
            wire = wrapper.connection.queuety_wire = Wire(wrapper.connection)
        if wire is not self._last_wire:
            self._last_wire = wire
            if self.owned and wire.direct:
                wire.send(self._settings("SET"))
        return wire

    def _settings(self, command: str) -> list[Statement]:
        # How long a frozen or cut-off worker can keep the locks of its transaction.
        patience = round(max(conf.get().WORKER_TIMEOUT, 2) * 1000)
        limits = {"lock_timeout": 250, "idle_in_transaction_session_timeout": patience, "tcp_user_timeout": patience}
        return [(f"{command} {name} = {value}", {}) for name, value in (_PLANNER | limits).items()]

    def _send(self, statements: list[Statement]) -> list[list[Row]]:
        if self._on_wire:
            with self.connection.wrap_database_errors:
                return self._wire().send_all(statements)
        results = []
        with self.connection.cursor() as cursor:
            for sql, params in statements:
                values = {name: to_parameter(value) for name, value in params.items()}
                cursor.execute(translate(sql, PSYCOPG).sql, values)
                results.append(cursor.fetchall() if cursor.rownumber is not None else [])
        return results

    def _begin(self) -> None:
        # A flush, a restore or a crash can turn a sequence back, so no id is kept from an earlier transaction.
        self._reserved = {}
        if self.owned:
            self._hints = []
            self.defer("BEGIN ISOLATION LEVEL READ COMMITTED")
            with self.connection.wrap_database_errors:
                if not self._wire().direct:
                    self._deferred += self._settings("SET LOCAL")
        if (wire := getattr(self.connection.connection, "queuety_wire", None)) and wire.transaction_tag:
            self.defer(_LABEL, tag=wire.transaction_tag, local=True)

    def _commit(self) -> None:
        # A transaction that notifies holds a cluster-wide lock through its commit, so hints follow it.
        self.defer("COMMIT")
        self._deferred += self._hints
        self.flush()

    def _rollback(self) -> None:
        if not self._wire().is_idle:
            self._wire().send([("ROLLBACK", {})])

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
        if self.connection.savepoint_ids:
            self.connection.check_constraints()  # A test's transaction goes on, so no setting may stay behind.
        else:
            self._on_wire = True
            self.defer("SET CONSTRAINTS ALL IMMEDIATE")
            self.defer("SET LOCAL enable_seqscan = off")
            self.defer("SET LOCAL idle_in_transaction_session_timeout = 2000")

    def notify(self, channel: str, payload: str) -> None:
        if self.owned:
            self._hints.append(("SELECT pg_notify(:channel, :payload)", {"channel": channel, "payload": payload}))
            return
        hint = _Notification(self.connection, channel, payload)
        if self.in_transaction and not self.connection.in_atomic_block:
            hint.send()  # Transactions managed by hand have no on_commit; the server holds it until the commit.
        elif not any(getattr(entry[1], "__self__", None) == hint for entry in self.connection.run_on_commit[-20:]):
            transaction.on_commit(hint.send_after_commit, self.connection.alias, robust=True)

    def listen(self, channel: str) -> int | None:
        with self.connection.wrap_database_errors:
            wire = self._wire()
            if not wire.direct:
                return None
            wire.send([(f"LISTEN {channel}", {})])
            return wire.connection.fileno()

    def notifications(self) -> list[str]:
        with self.connection.wrap_database_errors:
            return self._wire().notifications()

    def end_transactions(self, worker: int) -> None:
        self.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE right(application_name, length(:tag)) = :tag"
            " AND xact_start IS NOT NULL AND usename = session_user AND pid <> pg_backend_pid()",
            tag=_tag(worker),
        )

    def label(self, worker: int) -> None:
        if self.connection.autocommit:
            with self.connection.wrap_database_errors:
                wire = self._wire()
                if wire.direct:
                    wire.send([(_LABEL, {"tag": _tag(worker), "local": False})])
                else:  # A pooler's other clients would inherit a label that outlasted its transaction.
                    wire.transaction_tag = _tag(worker)

    @classmethod
    def tune_for_worker(cls, connection: BaseDatabaseWrapper) -> None:
        options = connection.settings_dict["OPTIONS"]
        options.pop("pool", None)  # A worker bounds its connections itself, and keeps them.
        for name, value in _LIBPQ.items():
            options.setdefault(name, value)

    @classmethod
    def is_contention(cls, error: BaseException) -> bool:
        return getattr(error.__cause__, "sqlstate", None) in ("55P03", "40P01", "40001")

    @classmethod
    def is_outage(cls, error: BaseException) -> bool:
        cause = error.__cause__
        if not isinstance(cause, psycopg.Error):
            return False
        if cause.sqlstate is None:
            return isinstance(cause, psycopg.OperationalError)
        return cause.sqlstate.startswith(("08", "57P", "25P03"))

    @classmethod
    def is_refusal(cls, error: BaseException) -> bool:
        return (getattr(error.__cause__, "sqlstate", None) or "").startswith(_REFUSALS)

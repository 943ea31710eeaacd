"""PostgreSQL: set-based writes, with a batch of rows as one array for each column."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import psycopg
from django.apps import apps
from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import conf
from django_queuety.db.session import PARAMETER, Row, Session, Statement
from django_queuety.db.wire import Wire, to_parameter, translate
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
_TYPES = {"BooleanField": "boolean", "CharField": "text", "TextField": "text", "DateTimeField": "timestamptz"}
_LABEL = (
    "SELECT set_config('application_name', ltrim(left(current_setting('application_name'), 40) || ' ' || :tag), :local)"
)
_BATCH_CHARACTERS = 64 * 1024 * 1024  # Well within the gigabyte that one message can hold.


@lru_cache(maxsize=256)
def _write_sql(table: str, columns: tuple[str, ...], same: tuple[str, ...], updating: bool) -> str:
    """Each of `columns` is an array parameter, and each of `same` a single value."""
    meta = apps.get_model("django_queuety", table.removeprefix("django_queuety_"))._meta
    types = {field.column: _TYPES.get(field.get_internal_type(), "bigint") for field in meta.concrete_fields}
    values = {name: f'CAST(r."{name}" AS {types[name]})' for name in columns}
    values |= {name: f"CAST(:{name} AS {types[name]})" for name in same}
    sent = {name: "text" if types[name] == "timestamptz" else types[name] for name in columns}
    arrays = ", ".join(f'unnest(CAST(:{name} AS {kind}[])) AS "{name}"' for name, kind in sent.items())
    source = f" FROM (SELECT {arrays}) r" if columns else ""
    if not updating:
        names = ", ".join(f'"{name}"' for name in values)
        return f"INSERT INTO {table} ({names}) SELECT {', '.join(values.values())}{source}"
    key = values.pop("id")
    changes = ", ".join(f'"{name}" = {value}' for name, value in values.items())
    return f"UPDATE {table} t SET {changes}{source} WHERE t.id = ANY(ARRAY[{key}])"


@lru_cache(maxsize=64)
def _each_sql(sql: str, names: tuple[str, ...]) -> str:
    arrays = ", ".join(f"CAST(:{name} AS bigint[])" for name in names)
    inner = PARAMETER.sub(r"given.\1", sql)
    return f"SELECT found.* FROM unnest({arrays}) given ({', '.join(names)}), LATERAL ({inner}) found"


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
        self._ids: list[int] = []
        self._id_block = 1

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
            self._ids = []  # After a crash, the server may hand out again ids that no commit used.
            if self.owned and wire.direct:
                wire.send(self._settings("SET"))
        return wire

    def _settings(self, command: str) -> list[Statement]:
        # How long a frozen or cut-off worker can keep the locks of its transaction.
        patience = round(max(conf.get().WORKER_TIMEOUT, 2) * 1000)
        limits = {"lock_timeout": 250, "idle_in_transaction_session_timeout": patience, "tcp_user_timeout": patience}
        return [(f"{command} {name} = {value}", {}) for name, value in (_PLANNER | limits).items()]

    def _send(self, statements: list[Statement]) -> list[Row]:
        if self._on_wire:
            with self.connection.wrap_database_errors:
                return self._wire().send(statements)
        with self.connection.cursor() as cursor:
            for sql, params in statements:
                cursor.execute(translate(sql), {name: to_parameter(value) for name, value in params.items()})
            return cursor.fetchall() if cursor.rownumber is not None else []

    def _begin(self) -> None:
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

    def query_each(self, sql: str, names: tuple[str, ...], rows: Sequence[Row]) -> list[Row]:
        if not rows:
            return []
        return self.query(_each_sql(sql, names), **dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))

    def insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Row], **same: Any) -> None:
        self._write(table, columns, rows, same, updating=False)

    def update(self, table: str, columns: tuple[str, ...], rows: Sequence[Row], **same: Any) -> None:
        self._write(table, columns, rows, same, updating=True)

    def _write(
        self, table: str, columns: tuple[str, ...], rows: Sequence[Row], same: dict[str, Any], *, updating: bool
    ) -> None:
        if len(rows) == 1:
            values = dict(zip(columns, rows[0], strict=True)) | same
            return self.defer(_write_sql(table, (), tuple(values), updating), **values)
        arrays = dict(zip(columns, map(list, zip(*rows, strict=True)), strict=True))
        size = sum(sum(map(len, array)) for array in arrays.values() if type(array[0]) is str and None not in array)
        if size <= _BATCH_CHARACTERS:
            return self.defer(_write_sql(table, columns, tuple(same), updating), **arrays, **same)
        self._write(table, columns, rows[: len(rows) // 2], same, updating=updating)
        return self._write(table, columns, rows[len(rows) // 2 :], same, updating=updating)

    def insert_pair(self, parent: str, child: str, **params: Any) -> int | None:
        rows = self.query(f"WITH parent AS ({parent}), child AS ({child}) SELECT id FROM parent", **params)
        return rows[0][0] if rows else None

    def new_id(self, table: str) -> int:
        if not self._ids:
            sql = f"SELECT nextval(pg_get_serial_sequence('{table}', 'id')) FROM generate_series(1, :count)"
            self._ids = [row[0] for row in reversed(self.query(sql, count=self._id_block))]
            self._id_block = min(self._id_block * 4, 256)
        return self._ids.pop()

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
        self.defer(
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

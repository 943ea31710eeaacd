"""PostgreSQL: one round trip resets a session, where connecting again would take a hundred times as long."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from operator import attrgetter
from time import monotonic
from typing import Any

import psycopg
from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.sql import Composable, quote

from django_queuety.db.reuse import statements
from django_queuety.db.reuse.base import ReusableConnection, Settings, driver_of
from django_queuety.db.reuse.statements import Effect

# DISCARD ALL would also drop the engine's prepared statements, and cannot share a round trip.
_RESET_SETTINGS = "SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; DISCARD SEQUENCES"
_RELEASE = "CLOSE ALL; UNLISTEN *; DISCARD TEMP; SELECT pg_catalog.pg_advisory_unlock_all()"
_IDENTITY = ("session_authorization", "role")  # They are set last, and in this order, because they take rights away.
_HOLDS_SOMETHING = """
    SELECT EXISTS (SELECT FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
        OR EXISTS (SELECT FROM pg_catalog.pg_listening_channels())
        OR EXISTS (SELECT FROM pg_catalog.pg_cursors)
        OR EXISTS (SELECT FROM pg_catalog.pg_depend
            WHERE refclassid = 'pg_catalog.pg_namespace'::regclass AND refobjid = pg_my_temp_schema())
"""
_SET_IN_SESSION = """
    SELECT name FROM pg_catalog.pg_settings WHERE source = 'session'
        AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')
"""
# pg_settings leaves out a project's own settings, such as app.tenant. These are the ones that its functions name.
_SET_BY_FUNCTIONS = r"""
    SELECT DISTINCT lower(found[1]) FROM pg_catalog.pg_proc,
        regexp_matches(prosrc, $$(?:set_config\s*\(\s*'|\mset\s+(?:session\s+)?)(\w+(?:\.\w+)+)$$, 'gi') found
    WHERE oid >= 16384 AND prosrc ILIKE '%set%'
"""
# Whether a trigger, view, default or policy might change a session, though the statement that runs it only names rows.
# It passes over PostgreSQL's own objects (ids below 16384), functions in C (languages 12 and 13) and this app's.
# The other numbers are the fixed ids of set_config and of the session's advisory lock functions.
_HAS_HIDDEN_EFFECTS = r"""
    SELECT EXISTS (
        SELECT FROM pg_catalog.pg_proc WHERE oid >= 16384 AND prolang NOT IN (12, 13) AND proname !~ '^django_queuety_'
        AND (prosrc = '' OR prosrc ~* $$set_config|advisory|\m(temp|pg_temp|listen|execute|open|prepare|reset|discard)$$
            OR prosrc ~* $$(^|[;\n'"]|\m(begin|then|else|loop))\s*set\s$$)
    ) OR EXISTS (
        SELECT FROM (
            SELECT ev_action::text FROM pg_catalog.pg_rewrite WHERE oid >= 16384
            UNION ALL SELECT adbin::text FROM pg_catalog.pg_attrdef
            UNION ALL SELECT concat(polqual, polwithcheck) FROM pg_catalog.pg_policy
        ) stored (tree) WHERE tree ~ ':funcid (2078|288[0-9]|289[0-2]) '
    )
"""
_SCHEMA_SECONDS = 2.0  # How long that answer is believed.
_SETTABLE = """
    SELECT name FROM pg_catalog.pg_settings
    WHERE (context = 'user' AND name NOT LIKE 'transaction%') OR name = 'session_replication_role'
"""
_MOST_STATEMENTS = 1000
_MOST_NAMES = 200  # A long job's parameters may hold any number of texts that look like the name of a setting.
_READ_ONLY_SECONDS = 1.0  # How long a replica's connection is kept before a new one is tried.


def read_statement(query: Any, params: object, driver: Any) -> statements.Reading:
    """What a cursor's `execute(query, params)` may do to its session."""
    if not isinstance(query, str):
        query = query.as_string(driver) if isinstance(query, Composable) else _as_text(query)
    reading = statements.read(query)
    if params and Effect.UNKNOWN in reading.effect:
        return reading._replace(names=reading.names.union(statements.names_among(params)))
    return reading


def _as_text(query: object) -> str:
    return query.decode(errors="replace") if isinstance(query, bytes) else repr(query)


def ask(driver: Any, sql: str) -> list[str | None]:
    """The first column of the last statement's rows. It goes straight to libpq, which begins no transaction."""
    result = driver.pgconn.exec_(sql.encode())
    if result.status not in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
        raise psycopg.OperationalError(result.get_error_message())
    values = (result.get_value(row, 0) for row in range(result.ntuples))
    return [None if value is None else value.decode(errors="replace") for value in values]


def current_settings(driver: Any, names: Iterable[str]) -> Settings:
    """The values of those of `names` that are settings."""
    names = list(names)
    sql = f"SELECT pg_catalog.current_setting(name, true) FROM unnest({quote(names, driver)}::text[]) name"
    return {name: value for name, value in zip(names, ask(driver, sql), strict=True) if value is not None}


def setting_sql(driver: Any, settings: Settings) -> str:
    """A statement that sets them all for the session."""
    names = [name for name in settings if name not in _IDENTITY] + [name for name in _IDENTITY if name in settings]
    calls = (f"pg_catalog.set_config({quote(name, driver)}, {quote(settings[name], driver)}, false)" for name in names)
    return f"SELECT {', '.join(calls)}"


def changeable_names(driver: Any) -> set[str]:
    """The settings that a statement may change without naming them, as it does through a function or a trigger."""
    return {*_IDENTITY, *map(str, ask(driver, _SETTABLE)), *map(str, ask(driver, _SET_BY_FUNCTIONS))}


def swap_settings(driver: Any, settings: Settings) -> Settings:
    """Apply `settings`, and return the values that they replace."""
    replaced = {name: value for name, value in current_settings(driver, settings).items() if value != settings[name]}
    if replaced:
        ask(driver, setting_sql(driver, {name: settings[name] for name in replaced}))
    return replaced


_only_rows: set[str] = set()  # Statements that are known to have no effect. Nearly every query is found here.


@cache
def watched(kind: Any) -> type:
    """A subclass of a cursor class that reports each statement. One for each connection would slow the driver down."""

    class Cursor(kind):  # type: ignore[misc]
        __slots__ = ()

        def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
            driver = self.connection
            driver.queuety_note(query, params, driver)
            return kind.execute(self, query, params, **options)

        def executemany(self, query: Any, params_seq: Any, **options: Any) -> Any:
            self.connection.queuety_note(query, None, self.connection)
            return kind.executemany(self, query, params_seq, **options)

        def stream(self, query: Any, params: Any = None, **options: Any) -> Any:
            self.connection.queuety_note(query, params, self.connection)
            return kind.stream(self, query, params, **options)

        def copy(self, statement: Any, params: Any = None, **options: Any) -> Any:
            self.connection.queuety_note(statement, params, self.connection)
            return kind.copy(self, statement, params, **options)

    return Cursor


class ReusablePostgreSQL(ReusableConnection):
    driver_state = attrgetter(
        "autocommit",
        "cursor_factory",
        "deferrable",
        "isolation_level",
        "prepare_threshold",
        "read_only",
        "row_factory",
    )

    def __init__(self, owner: BaseDatabaseWrapper) -> None:
        self._effect = Effect.NONE  # Of all statements since the last reset.
        self._names: set[str] = set()  # Of the settings that those may have changed.
        self._set_by_functions: list[str] | None = None
        self._has_hidden_effects = True
        self._ask_again_at = 0.0
        super().__init__(owner)
        try:
            with owner.wrap_database_errors:
                self._remember_start()
        except Error:
            self.close()
            raise

    def _connect(self) -> None:
        """Watch the statements from the first one, so that what receivers set up is known."""
        owner: Any = self.owner
        get_new_connection = owner.get_new_connection

        def get_watched_connection(params: Any) -> Any:
            connection = get_new_connection(params)
            self._watch(getattr(connection, "driver_connection", connection))
            return connection

        owner.get_new_connection = get_watched_connection
        try:
            owner.ensure_connection()
        finally:
            del owner.get_new_connection

    def _watch(self, driver: Any) -> None:
        server_cursor = driver.server_cursor_factory

        def named_cursor(*arguments: Any, **options: Any) -> Any:
            self.watch_cursor(cursor := server_cursor(*arguments, **options))
            return cursor

        def counted(end: Callable[[], None]) -> Callable[[], None]:
            def count_and_end() -> None:
                self.transactions_ended += 1
                end()

            return count_and_end

        driver.queuety_note = self._note
        driver.cursor_factory, driver.server_cursor_factory = watched(driver.cursor_factory), named_cursor
        driver.commit, driver.rollback = counted(driver.commit), counted(driver.rollback)

    def _note(self, query: Any, params: object, driver: Any) -> None:
        if type(query) is str and query in _only_rows:
            return
        effect, names = read_statement(query, params, driver)
        if effect is not Effect.NONE:
            self._effect |= effect
            self.transactions_ended += Effect.ENDS_TRANSACTION in effect
            if Effect.SETS in effect or len(self._names) < _MOST_NAMES:
                self._names |= names
        elif type(query) is str and len(query) <= statements.LONGEST_CACHED:
            if len(_only_rows) >= _MOST_STATEMENTS:
                _only_rows.clear()
            _only_rows.add(query)

    def _remember_start(self) -> None:
        """Note what OPTIONS and the `connection_created` receivers have set up."""
        driver = self.driver
        # A pooler reports a process id of its own making. Behind one, the session may be another client's by now.
        self._direct = ask(driver, "SELECT pg_backend_pid()") == [str(driver.info.backend_pid)]
        self._direct &= getattr(getattr(self.owner.connection, "queuety_wire", None), "direct", True)
        self._read_only = ask(driver, "SHOW transaction_read_only") == ["on"]
        self._start: Settings = {}
        self._engine_settings: Settings = {}
        self._holds_from_start = False
        if self._direct:
            self._holds_from_start = ask(driver, _HOLDS_SOMETHING) == ["t"]
            self._start = current_settings(driver, self._all_names())
            self._engine_settings = current_settings(driver, ["search_path", *_IDENTITY])
            ordinary = {"session_authorization": driver.info.user, "role": "none"}
            changed = {name: value for name, value in self._start.items() if value != ordinary.get(name)}
            parts = [_RESET_SETTINGS, *([] if self._holds_from_start else [_RELEASE])]
            self._reset_sql = "; ".join([*parts, setting_sql(driver, changed)] if changed else parts).encode()
        self._forget_statements()

    def _all_names(self) -> set[str]:
        """The name of every setting that may have been changed in this session."""
        names = {*self._names, *self._start, *_IDENTITY, *map(str, ask(self.driver, _SET_IN_SESSION))}
        if Effect.UNKNOWN in self._effect:
            if self._set_by_functions is None:
                self._set_by_functions = list(map(str, ask(self.driver, _SET_BY_FUNCTIONS)))
            names.update(self._set_by_functions)
        return names

    def _forget_statements(self) -> None:
        self._effect = Effect.NONE
        self._names.clear()

    @classmethod
    def in_transaction(cls, wrapper: BaseDatabaseWrapper) -> bool:
        status = driver_of(wrapper).pgconn.transaction_status
        if status == TransactionStatus.UNKNOWN:  # The connection is gone, with whatever it had not committed.
            return not wrapper.autocommit
        return bool(status != TransactionStatus.IDLE)

    def watch_cursor(self, cursor: Any) -> None:
        if isinstance(cursor, psycopg.ServerCursor):  # Its statement does not pass the watch.
            self._effect |= Effect.UNKNOWN

    def has_written(self) -> bool:
        with suppress(psycopg.Error):
            return ask(self.driver, "SELECT pg_current_xact_id_if_assigned()") != [None]
        return True

    def is_outdated(self, age_seconds: float, *, must_write: bool) -> bool:
        # A session that began read-only stays so, though the database or its address has since become writable.
        return self._read_only and (must_write or age_seconds > _READ_ONLY_SECONDS)

    def _is_past_resetting(self) -> bool:
        if self.driver.pgconn.transaction_status != TransactionStatus.IDLE or self._is_driver_changed():
            return True
        if self._effect is Effect.NONE:
            return False
        if not self._direct:
            return bool(self._effect & (Effect.SETS | Effect.LASTING))
        # A reset cannot tell a job's locks and temporary tables from those of a receiver.
        return Effect.LASTING in self._effect or (self._holds_from_start and Effect.UNKNOWN in self._effect)

    def read_settings(self) -> Settings | None:
        if self._is_past_resetting():
            return None
        if self._effect is Effect.NONE or not self._direct:
            return {}
        names = self._names
        try:
            if Effect.UNKNOWN in self._effect:
                if ask(self.driver, _HOLDS_SOMETHING) == ["t"]:
                    return None
                names = self._all_names()
            found = current_settings(self.driver, names)
        except psycopg.Error:
            return None
        return {name: value for name, value in found.items() if value != self._start.get(name)}

    def apply(self, settings: Settings) -> None:
        self._effect |= Effect.SETS
        self._names.update(settings)
        with self.owner.wrap_database_errors:
            ask(self.driver, setting_sql(self.driver, settings))

    def engine_settings(self) -> Settings:
        return {} if self._effect is Effect.NONE else self._engine_settings

    def reset(self) -> bool:
        if self._is_past_resetting():
            return False
        only_rows = self._effect is Effect.NONE
        self._forget_statements()
        try:
            if not self._direct or (only_rows and not self._may_hide_effects()):
                return True
            return bool(self.driver.pgconn.exec_(self._reset_sql).status != ExecStatus.FATAL_ERROR)
        except psycopg.Error:
            return False

    def _may_hide_effects(self) -> bool:
        """Whether reading and writing rows might have changed the session. Most jobs do no more than that."""
        if (now := monotonic()) < self._ask_again_at:
            return self._has_hidden_effects
        self._has_hidden_effects = ask(self.driver, _HAS_HIDDEN_EFFECTS) == ["t"]
        self._ask_again_at = now + _SCHEMA_SECONDS
        return self._has_hidden_effects

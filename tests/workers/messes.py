"""Ways to leave a connection dirty, and a way to look at one. Each takes the alias of a database."""

from django.db import connections, transaction
from django.db.backends.signals import connection_created
from django.db.models import CharField, Func, Value

from tests.app.models import Account


def sql(alias, statement, params=None):
    with connections[alias].cursor() as cursor:
        cursor.execute(statement, params)
        return cursor.fetchall() if cursor.description else None


def statement(text, *params):
    return lambda alias: sql(alias, text, params or None)


def write(alias, name="lost"):
    Account.objects.using(alias).create(name=name)


def raw_begin(alias):
    sql(alias, "BEGIN")
    write(alias)


def autocommit_off(alias):
    transaction.set_autocommit(False, alias)
    write(alias)


def open_block(alias):
    transaction.atomic(alias).__enter__()
    write(alias)
    transaction.on_commit(lambda: write(alias, "a callback of a transaction that never committed"), alias)


def open_savepoint(alias):
    transaction.atomic(alias).__enter__()
    open_block(alias)


def change_the_wrapper(alias):
    wrapper = connections[alias]
    sql(alias, "SELECT 1")
    wrapper.tenant = "a"
    wrapper.force_debug_cursor = True
    wrapper.execute_wrappers.append(lambda execute, *arguments: execute(*arguments))
    wrapper.settings_dict["OPTIONS"]["left_behind"] = True


def through_the_driver(text):
    def mess(alias):
        connections[alias].ensure_connection()
        connections[alias].connection.execute(text)

    return mess


def change_the_driver(alias):
    connections[alias].ensure_connection()
    connections[alias].connection.row_factory = lambda *arguments: None


_half_read = []


def leave_a_cursor(alias):
    cursor = connections[alias].chunked_cursor()
    cursor.execute("SELECT id FROM django_migrations")
    cursor.fetchone()
    _half_read.append(cursor)


def set_through_the_orm(alias):
    call = Func(Value("search_path"), Value("nowhere"), False, function="set_config", output_field=CharField())
    list(Account.objects.using(alias).annotate(path=call)[:1])


def stream_a_setting(alias):
    connections[alias].ensure_connection()
    list(connections[alias].connection.cursor().stream("SELECT set_config('work_mem', '99', false)"))


def read_only_driver(alias):
    connections[alias].ensure_connection()
    connections[alias].connection.read_only = True


TRANSACTIONS = {mess.__name__: mess for mess in (raw_begin, autocommit_off, open_block, open_savepoint)}
_EVERYWHERE = {
    "wrapper": change_the_wrapper,
    "driver": change_the_driver,
    "cursor": leave_a_cursor,
    "close": lambda alias: (sql(alias, "SELECT 1"), connections[alias].close()),
    "close the driver": lambda alias: (sql(alias, "SELECT 1"), connections[alias].connection.close()),
    "temporary table": statement("CREATE TEMP TABLE app_account (id integer)"),
}
_BY_VENDOR = {
    "sqlite": {
        "pragma": statement("PRAGMA foreign_keys = OFF"),
        "query only": through_the_driver("/* A comment. */ PRAGMA query_only = ON"),
        "attach": statement("ATTACH ':memory:' AS more"),
        "temporary view": statement("CREATE VIEW temp.mine AS SELECT 1"),
    },
    "postgresql": {
        "search path": statement("SET search_path = nowhere"),
        "set_config": statement("SELECT set_config(%s, %s, false)", "app.tenant", "a"),
        "function": statement("SELECT become_tenant('a')"),
        "stream": stream_a_setting,
        "orm": set_through_the_orm,
        "driver's cursor": through_the_driver("SET search_path = nowhere"),
        "role": statement("SET ROLE pg_monitor"),
        "user": statement("SET SESSION AUTHORIZATION pg_monitor"),
        "timeout": statement("SET statement_timeout = '7s'"),
        "time zone": statement("SET TIME ZONE 'Asia/Tokyo'"),
        "read only": statement("SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY"),
        "read-only driver": read_only_driver,
        "reset all": statement("RESET ALL"),
        "discard all": statement("DISCARD ALL"),
        "deallocate all": statement("DEALLOCATE ALL"),
        "prepare": statement("PREPARE mine AS SELECT 1"),
        "lock": statement("SELECT pg_try_advisory_lock(7)"),
        "listen": statement("LISTEN news"),
        "declare": statement("DECLARE mine CURSOR WITH HOLD FOR SELECT 1"),
        "select into": statement("SELECT 1 AS n INTO TEMP mine"),
    },
}
BECOME_TENANT = """
    CREATE OR REPLACE FUNCTION become_tenant(name text) RETURNS text LANGUAGE sql
    AS $$ SELECT set_config('app.tenant', name, false) $$
"""

_QUESTIONS = {
    "sqlite": [
        "SELECT * FROM pragma_foreign_keys, pragma_query_only, pragma_cache_size",
        "SELECT name FROM pragma_database_list WHERE name <> 'temp'",
        "SELECT name FROM temp.sqlite_master",
    ],
    "postgresql": [
        "SELECT name, setting FROM pg_settings WHERE source = 'session' AND name !~ '^transaction_' ORDER BY name",
        "SELECT current_user, session_user, current_setting('transaction_read_only')",
        "SELECT coalesce(current_setting(name, true), '') FROM unnest(ARRAY['app.tenant', 'app.site']) name",
        "SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()",
        "SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()",
        "SELECT * FROM pg_listening_channels()",
        "SELECT name FROM pg_cursors UNION SELECT name FROM pg_prepared_statements WHERE from_sql",
    ],
}


def lasting(vendor):
    """The messes that a job may leave and still succeed."""
    return _EVERYWHERE | _BY_VENDOR[vendor]


def make(name, alias):
    (TRANSACTIONS | lasting(connections[alias].vendor))[name](alias)


def look(alias):
    """All that a job could inherit, as text."""
    wrapper = connections[alias]
    with transaction.atomic(alias):
        answers = [sql(alias, question) for question in _QUESTIONS[wrapper.vendor]]
    attributes = [getattr(wrapper, name, None) for name in ("tenant", "site", "force_debug_cursor", "autocommit")]
    return repr([*answers, *attributes, len(wrapper.execute_wrappers), sorted(wrapper.settings_dict["OPTIONS"])])


def set_up(connection, **kwargs):
    """A `connection_created` receiver."""
    connection.site = "shop"
    connection.execute_wrappers.append(lambda execute, *arguments: execute(*arguments))
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute("PRAGMA cache_size = -4321")
        else:
            cursor.execute("SET work_mem = 4321; SET app.site = 'shop'")
        if connection.alias == "other":
            cursor.execute("CREATE TEMP TABLE scratch (n integer)")


def connect_set_up():
    connection_created.connect(set_up)

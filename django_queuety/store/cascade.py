"""The trigger that deletes a run's steps, jobs and attempts with it.

Django's own cascade lists a run's steps before it has the run's lock, so it misses what a worker adds meanwhile, and
plain SQL does not cascade at all. A trigger runs once the deletion holds the run's row. So it sees every row, and it
takes its locks in the engine's order: run, step, jobs.

It is installed after every `migrate` that finds it missing. That serves a test database without migrations, and
SQLite, where Django alters a table by making it again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db import connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations import Migration

from django_queuety.models import Workflow
from django_queuety.store.prune import TOMBSTONES
from django_queuety.store.tables import ATTEMPTS, JOBS, RUNS, STEPS

_NAME = "django_queuety_delete_run"


class _Trigger(NamedTuple):
    find: str
    create: Sequence[str]
    drop: str


# The tables are named with the schema of the runs' table, because whoever deletes may have any `search_path`.
# TRUNCATE is followed by DELETE, since a table cannot be truncated again by the statement that is truncating it.
_FUNCTION = f"""
    CREATE OR REPLACE FUNCTION {_NAME}() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        here text := quote_ident(TG_TABLE_SCHEMA);
        steps bigint[];
    BEGIN
        IF TG_OP = 'TRUNCATE' THEN
            EXECUTE 'DELETE FROM ' || here || '.{STEPS}';
            EXECUTE 'DELETE FROM ' || here || '.{JOBS}';
            EXECUTE 'DELETE FROM ' || here || '.{ATTEMPTS}';
            EXECUTE 'DELETE FROM ' || here || '.{TOMBSTONES}';
            RETURN NULL;
        END IF;
        EXECUTE 'WITH gone AS (DELETE FROM ' || here || '.{STEPS} WHERE workflow_id = ANY($1) RETURNING id)'
            ' SELECT array_agg(id) FROM gone' INTO steps USING ARRAY(SELECT id FROM deleted_runs);
        IF steps IS NOT NULL THEN
            EXECUTE 'DELETE FROM ' || here || '.{JOBS} WHERE step_id = ANY($1)' USING steps;
            EXECUTE 'DELETE FROM ' || here || '.{ATTEMPTS} WHERE step_id = ANY($1)' USING steps;
        END IF;
        RETURN NULL;
    END $$
"""
_ITS_STEPS = f"(SELECT id FROM {STEPS} WHERE workflow_id = OLD.id)"
_TRIGGERS = {
    "postgresql": _Trigger(
        find=f"SELECT 1 FROM pg_trigger WHERE tgname = '{_NAME}' AND tgrelid = to_regclass('{RUNS}')",
        create=[
            _FUNCTION,
            f"CREATE OR REPLACE TRIGGER {_NAME} AFTER DELETE ON {RUNS} REFERENCING OLD TABLE AS deleted_runs"
            f" EXECUTE FUNCTION {_NAME}()",
            f"CREATE OR REPLACE TRIGGER {_NAME}s AFTER TRUNCATE ON {RUNS} EXECUTE FUNCTION {_NAME}()",
        ],
        drop=f"DROP FUNCTION IF EXISTS {_NAME}() CASCADE",
    ),
    "sqlite": _Trigger(
        find=f"SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND name = '{_NAME}'",
        create=[
            f"CREATE TRIGGER IF NOT EXISTS {_NAME} AFTER DELETE ON {RUNS} BEGIN"
            f" DELETE FROM {ATTEMPTS} WHERE step_id IN {_ITS_STEPS};"
            f" DELETE FROM {JOBS} WHERE step_id IN {_ITS_STEPS};"
            f" DELETE FROM {STEPS} WHERE workflow_id = OLD.id; END"
        ],
        drop=f"DROP TRIGGER IF EXISTS {_NAME}",
    ),
}

# For the runs that were deleted while there was no trigger. Their jobs may be many, so they are left to `prune`.
_BURY_ORPHANS = (
    f"DELETE FROM {STEPS} WHERE NOT EXISTS (SELECT 1 FROM {RUNS} w WHERE w.id = {STEPS}.workflow_id)",
    f"DELETE FROM {ATTEMPTS} WHERE NOT EXISTS (SELECT 1 FROM {STEPS} s WHERE s.id = {ATTEMPTS}.step_id)",
    f'INSERT INTO {TOMBSTONES} (step_id, jobs) SELECT step_id, (SELECT max("index") + 1 FROM {JOBS} j'
    f" WHERE j.step_id = owners.step_id) FROM (SELECT DISTINCT step_id FROM {JOBS}) owners"
    f" WHERE NOT EXISTS (SELECT 1 FROM {STEPS} s WHERE s.id = owners.step_id) ON CONFLICT DO NOTHING",
)


def install(connection: BaseDatabaseWrapper) -> None:
    """It takes no lock if the trigger is there already."""
    trigger = _TRIGGERS[connection.vendor]
    with connection.cursor() as cursor:
        cursor.execute(trigger.find)
        if cursor.fetchall():
            return
        with transaction.atomic(connection.alias):
            for statement in (*trigger.create, *_BURY_ORPHANS):
                cursor.execute(statement)


def remove(connection: BaseDatabaseWrapper) -> None:
    with connection.cursor() as cursor:
        cursor.execute(_TRIGGERS[connection.vendor].drop)


def before_migrate(using: str, plan: Sequence[tuple[Migration, bool]] = (), **kwargs: Any) -> None:
    """SQLite refuses to make a table again while a trigger names it."""
    connection = connections[using]
    if connection.vendor == "sqlite" and any(step.app_label == Workflow._meta.app_label for step, _ in plan):
        remove(connection)


def after_migrate(using: str, **kwargs: Any) -> None:
    connection = connections[using]
    is_ours = connection.vendor in _TRIGGERS and router.allow_migrate_model(using, Workflow)
    # The table of tombstones is missing if the app has been migrated backwards.
    if is_ours and TOMBSTONES.name in connection.introspection.table_names():
        install(connection)

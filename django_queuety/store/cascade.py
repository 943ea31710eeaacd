"""The trigger that deletes a run's rows and its descendants with it.

Django's own cascade lists a run's steps before it has the run's lock, so it misses what a worker adds meanwhile, and
plain SQL does not cascade at all. A trigger runs once the deletion holds the run's row. So it sees every row, and it
takes its locks in the engine's order: run, step, jobs. It may wait for a second run's lock, because a tick that holds
one run never waits for another.

Plain SQL can delete a child alone. The trigger then gives the answers that the child owed, so that its parent goes on.

It is installed after every `migrate` that finds it missing. That serves a test database without migrations, and
SQLite, where Django alters a table by making it again.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db import connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations import Migration

from django_queuety.db.sqlite import SQLITE
from django_queuety.db.wire import PSYCOPG
from django_queuety.models import Workflow
from django_queuety.store.prune import TOMBSTONES
from django_queuety.store.tables import ATTEMPTS, EVENTS, INBOX, JOBS, RUNS, STEPS
from django_queuety.vocabulary import WORK_CHANNEL, WORK_READY, Verb

_NAME = "django_queuety_delete_run"


class _Trigger(NamedTuple):
    find: str
    create: Sequence[str]
    drop: Sequence[str]


def _answer_parents(deleted: str, clock: str, schema: str = "") -> str:
    """Fail the branches that wait for these runs: those whose questions they have read, and those still unread."""
    body = json.dumps(["WorkflowDeleted", "Its child run was deleted."])
    return (
        f"INSERT INTO {schema}{INBOX} (workflow_id, verb, job_id, token, size, sent_us, body)"
        f" SELECT parent_id, '{Verb.FAILED}', job_id, token, 0, {clock}, '{body}' FROM ("
        f"SELECT parent_id, asking_job_id AS job_id, asking_token AS token FROM {deleted} d WHERE question IS NOT NULL"
        f" UNION ALL SELECT d.parent_id, i.job_id, i.token FROM {deleted} d JOIN {schema}{INBOX} i"
        f" ON i.workflow_id = d.id WHERE i.verb IN ('{Verb.RETRY}', '{Verb.UNDO}', '{Verb.UNDO_AGAIN}')"
        f") owed WHERE EXISTS (SELECT 1 FROM {schema}{RUNS} w WHERE w.id = owed.parent_id)"
    )


# The tables are named with the schema of the runs' table, because whoever deletes may have any `search_path`.
# TRUNCATE is followed by DELETE, since a table cannot be truncated again by the statement that is truncating it.
# The parents are locked so that a question which one of them is posting just now gets its answer too.
# Deleting the children fires the trigger again, for the next level.
_FUNCTION = f"""
    CREATE OR REPLACE FUNCTION {_NAME}() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        here text := quote_ident(TG_TABLE_SCHEMA);
        runs bigint[];
        parents bigint[];
        steps bigint[];
    BEGIN
        IF TG_OP = 'TRUNCATE' THEN
            EXECUTE 'DELETE FROM ' || here || '.{STEPS}';
            EXECUTE 'DELETE FROM ' || here || '.{JOBS}';
            EXECUTE 'DELETE FROM ' || here || '.{ATTEMPTS}';
            EXECUTE 'DELETE FROM ' || here || '.{TOMBSTONES}';
            EXECUTE 'DELETE FROM ' || here || '.{INBOX}';
            EXECUTE 'DELETE FROM ' || here || '.{EVENTS}';
            RETURN NULL;
        END IF;
        runs := ARRAY(SELECT id FROM deleted_runs);
        IF cardinality(runs) = 0 THEN
            RETURN NULL;
        END IF;
        EXECUTE 'SELECT array_agg(id) FROM (SELECT id FROM ' || here || '.{RUNS}'
            ' WHERE id = ANY($1) FOR NO KEY UPDATE) locked' INTO parents
            USING ARRAY(SELECT DISTINCT parent_id FROM deleted_runs WHERE parent_job_id IS NOT NULL);
        IF parents IS NOT NULL THEN
            EXECUTE format($answers${_answer_parents("deleted_runs", PSYCOPG.clock, "%1$s.")}$answers$, here);
            PERFORM pg_notify('{WORK_CHANNEL}', '{WORK_READY}');
        END IF;
        EXECUTE 'WITH gone AS (DELETE FROM ' || here || '.{STEPS} WHERE workflow_id = ANY($1) RETURNING id)'
            ' SELECT array_agg(id) FROM gone' INTO steps USING runs;
        IF steps IS NOT NULL THEN
            EXECUTE 'DELETE FROM ' || here || '.{JOBS} WHERE step_id = ANY($1)' USING steps;
            EXECUTE 'DELETE FROM ' || here || '.{ATTEMPTS} WHERE step_id = ANY($1)' USING steps;
        END IF;
        EXECUTE 'DELETE FROM ' || here || '.{RUNS} WHERE parent_id = ANY($1)' USING runs;
        -- These come last, because a child may have answered while the deletion waited for it.
        EXECUTE 'DELETE FROM ' || here || '.{INBOX} WHERE workflow_id = ANY($1)' USING runs;
        EXECUTE 'DELETE FROM ' || here || '.{EVENTS} WHERE workflow_id = ANY($1)' USING runs;
        RETURN NULL;
    END $$
"""
_ITS_STEPS = f"(SELECT id FROM {STEPS} WHERE workflow_id = OLD.id)"
_OLD_RUN = (
    "(SELECT OLD.id AS id, OLD.parent_id AS parent_id, OLD.question AS question,"
    " OLD.asking_job_id AS asking_job_id, OLD.asking_token AS asking_token)"
)
_ITS_DESCENDANTS = (
    f"(WITH RECURSIVE below(id) AS (SELECT id FROM {RUNS} WHERE parent_id = OLD.id"
    f" UNION SELECT w.id FROM below JOIN {RUNS} w ON w.parent_id = below.id) SELECT id FROM below)"
)
_TRIGGERS = {
    "postgresql": _Trigger(
        find=f"SELECT 1 FROM pg_trigger WHERE tgname = '{_NAME}' AND tgrelid = to_regclass('{RUNS}')",
        create=[
            _FUNCTION,
            f"CREATE OR REPLACE TRIGGER {_NAME} AFTER DELETE ON {RUNS} REFERENCING OLD TABLE AS deleted_runs"
            f" EXECUTE FUNCTION {_NAME}()",
            f"CREATE OR REPLACE TRIGGER {_NAME}s AFTER TRUNCATE ON {RUNS} EXECUTE FUNCTION {_NAME}()",
        ],
        drop=[f"DROP FUNCTION IF EXISTS {_NAME}() CASCADE"],
    ),
    # A trigger of SQLite cannot fire itself. So a second one deletes all the descendants, and each fires the first.
    "sqlite": _Trigger(
        find=f"SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND name = '{_NAME}'",
        create=[
            f"CREATE TRIGGER IF NOT EXISTS {_NAME} AFTER DELETE ON {RUNS} BEGIN"
            f" {_answer_parents(_OLD_RUN, SQLITE.clock)};"
            f" DELETE FROM {INBOX} WHERE workflow_id = OLD.id;"
            f" DELETE FROM {EVENTS} WHERE workflow_id = OLD.id;"
            f" DELETE FROM {ATTEMPTS} WHERE step_id IN {_ITS_STEPS};"
            f" DELETE FROM {JOBS} WHERE step_id IN {_ITS_STEPS};"
            f" DELETE FROM {STEPS} WHERE workflow_id = OLD.id; END",
            f"CREATE TRIGGER IF NOT EXISTS {_NAME}_tree AFTER DELETE ON {RUNS}"
            f" WHEN EXISTS (SELECT 1 FROM {RUNS} WHERE parent_id = OLD.id) BEGIN"
            f" DELETE FROM {RUNS} WHERE id IN {_ITS_DESCENDANTS}; END",
        ],
        drop=[f"DROP TRIGGER IF EXISTS {_NAME}", f"DROP TRIGGER IF EXISTS {_NAME}_tree"],
    ),
}

# For the runs that were deleted while there was no trigger. Their jobs may be many, so they are left to `prune`.
_BURY_ORPHANS = (
    f"DELETE FROM {RUNS} WHERE parent_id IS NOT NULL"
    f" AND NOT EXISTS (SELECT 1 FROM {RUNS} w WHERE w.id = {RUNS}.parent_id)",
    f"DELETE FROM {EVENTS} WHERE NOT EXISTS (SELECT 1 FROM {RUNS} w WHERE w.id = {EVENTS}.workflow_id)",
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
        for statement in _TRIGGERS[connection.vendor].drop:
            cursor.execute(statement)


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

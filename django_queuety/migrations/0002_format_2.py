"""From format 1 to format 2, in one transaction that rewrites no large table.

A worker of format 1 may still be running. Afterwards it can neither tick nor send a heartbeat, because of
`Step.unimportable_us` and `Worker.trouble`, so new workers take over its jobs.
"""

import json
import time
from typing import Any

from django.apps.registry import Apps
from django.db import OperationalError, migrations, models, transaction
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

import django_queuety.kinds
from django_queuety import job_ids
from django_queuety.models.step import VisitManager
from django_queuety.store import cascade

PATIENCE_SECONDS = 60
WORKERS_GRACE_SECONDS = 2

# In the order in which a tick takes them.
TABLES = [f"django_queuety_{name}" for name in ("step", "workflow", "job", "attempt", "ratelimit", "worker")]
HOLDERS = """
    FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
    AND pid IN (SELECT pid FROM pg_locks WHERE granted AND relation = ANY(%s::text[]::regclass[]))
"""
# What `engine.schedule` would have stored, worked out from what format 1 did store.
WAITS_FOR = """
    UPDATE django_queuety_step AS s SET waits_for = (
        SELECT CASE
            WHEN s.kind NOT IN ('on_failure', 'signal') AND w.status <> 'running' THEN 'paused'
            WHEN s.kind NOT IN ('on_failure', 'signal') AND w.cleanup <> '' THEN 'cleanup'
            WHEN s.ready THEN NULL
            WHEN s.claims = 0 AND s.not_before_us = s.started_us THEN 'delayed'
            WHEN s.succeeded + s.failed + s.running >= s.total THEN NULL
            WHEN s.committed >= CASE s.mode WHEN 'first_success' THEN 1 WHEN 'quorum' THEN s.quorum END THEN NULL
            WHEN s.wake_us = s.not_before_us OR s.not_before_us >= s.deadline_us THEN 'turn'
            WHEN s.next_index >= s.total AND (s.wake_us = s.retry_us OR s.retry_us >= s.deadline_us) THEN 'backoff'
            WHEN s.running > 0 THEN 'concurrency'
        END FROM django_queuety_workflow w WHERE w.id = s.workflow_id
    ) WHERE s.status = 'running'
"""
# Only a running step, or a failed one that may be retried, can still give its state to a job.
STATE_BYTES = """
    UPDATE django_queuety_step AS s SET state_bytes = (
        SELECT {length}(w.stored_state) FROM django_queuety_workflow w WHERE w.id = s.workflow_id
    ) WHERE s.status IN ('running', 'failed') AND s.kind <> 'signal'
"""


def lock_tables(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    """Take every lock at the start, and let go of all of them whenever one is not granted soon.

    So the migration cannot deadlock, and the site's queries never queue up behind it while it waits.
    """
    if editor.connection.vendor != "postgresql":
        return
    began = time.monotonic()
    with editor.connection.cursor() as cursor:
        while not try_locks(editor):
            waited = time.monotonic() - began
            cursor.execute("SELECT pg_stat_clear_snapshot()")
            if waited > PATIENCE_SECONDS:
                cursor.execute(f"SELECT pid {HOLDERS}", [TABLES])
                raise OperationalError(
                    f"Other transactions have held django_queuety's tables for {PATIENCE_SECONDS} s, so nothing was "
                    f"migrated. Their process ids in pg_stat_activity are {[pid for (pid,) in cursor.fetchall()]}. "
                    "Run migrate again once they have ended."
                )
            if waited > WORKERS_GRACE_SECONDS:
                # An old worker's job that loses its transaction is run again, as after any lost connection.
                cursor.execute(
                    f"SELECT pg_terminate_backend(pid) {HOLDERS}"
                    " AND application_name ~ 'queuety-[0-9a-f]{12,}$' AND usename = current_user",
                    [TABLES],
                )
            time.sleep(0.2)


def try_locks(editor: BaseDatabaseSchemaEditor) -> bool:
    try:
        with transaction.atomic(editor.connection.alias), editor.connection.cursor() as cursor:
            # The first mode holds up no query. It waits long enough for autovacuum to give way.
            for mode, patience in (("SHARE UPDATE EXCLUSIVE", "3s"), ("ACCESS EXCLUSIVE", "150ms")):
                cursor.execute(f"SET LOCAL lock_timeout = '{patience}'")
                cursor.execute(f"LOCK TABLE {', '.join(TABLES)} IN {mode} MODE")
            cursor.execute("SET LOCAL lock_timeout = DEFAULT")
    except OperationalError as error:
        if getattr(error.__cause__, "sqlstate", None) not in ("55P03", "40P01"):  # A lock timeout and a deadlock.
            raise
        return False
    return True


def widen_tokens(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    """Changing the column's type would rewrite the table. SQLite's integers are wide already.

    A token matters only while its lease lasts: an atomic job in flight needs it in order to commit.
    """
    if editor.connection.vendor != "postgresql":
        return
    with editor.connection.cursor() as cursor:
        cursor.execute("ALTER TABLE django_queuety_job DROP COLUMN token, ADD COLUMN token bigint")
        cursor.execute("SELECT id, leases FROM django_queuety_step WHERE busy AND id > 0")
        spans = [
            (int(token), job_ids.first_of(step_id) + first, job_ids.first_of(step_id) + stop)
            for step_id, leases in cursor.fetchall()
            for token, (_worker, bounds) in json.loads(leases or "{}").items()
            for first, stop in zip(bounds[::2], bounds[1::2], strict=True)
        ]
        cursor.executemany("UPDATE django_queuety_job SET token = %s WHERE id >= %s AND id < %s", spans)


def fill_new_columns(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    editor.execute(WAITS_FOR)
    # A state is ASCII. PostgreSQL knows a value's length in bytes without unpacking it.
    editor.execute(STATE_BYTES.format(length="octet_length" if editor.connection.vendor == "postgresql" else "length"))
    # The column held the last turn that was promised. Those steps wake at their turns, and then join the new line.
    editor.execute("UPDATE django_queuety_ratelimit SET line_us = 0")


def install_cascade(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    """PostgreSQL gets the trigger under the locks that are held now. SQLite gets it once every migration has run."""
    if editor.connection.vendor == "postgresql":
        cascade.install(editor.connection)


def remove_cascade(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    cascade.remove(editor.connection)


def run_key(related_name: str, **options: Any) -> Any:
    return models.ForeignKey(
        "django_queuety.workflow", models.DO_NOTHING, related_name=related_name, db_constraint=False, **options
    )


def where_set(name: str, *fields: str, column: str) -> models.Index:
    return models.Index(fields=list(fields), condition=models.Q((f"{column}__isnull", False)), name=name)


HINTS = {"model_name": "workflow"}
UNDO_STATUSES = [("running", "running"), ("done", "done"), ("failed", "failed")]

TREES_AND_UNDO = [
    migrations.AddField("job", "has_run", models.BooleanField(null=True)),
    migrations.AddField("step", "undo_mark", models.CharField(max_length=16, null=True)),
    migrations.AddField("step", "undo_index", models.IntegerField(null=True)),
    migrations.AddField("workflow", "parent", run_key("children", null=True, blank=True, db_index=False)),
    migrations.AddField("workflow", "root_id", models.BigIntegerField(null=True)),
    migrations.AddField("workflow", "parent_job_id", models.BigIntegerField(null=True)),
    migrations.AddField("workflow", "is_bulk", models.BooleanField(null=True)),
    migrations.AddField("workflow", "hold", models.CharField(max_length=16, null=True)),
    migrations.AddField("workflow", "question", models.CharField(max_length=16, null=True)),
    migrations.AddField("workflow", "asking_job_id", models.BigIntegerField(null=True)),
    migrations.AddField("workflow", "asking_token", models.BigIntegerField(null=True)),
    migrations.AddField(
        "workflow", "undo_status", models.CharField("undo", max_length=16, choices=UNDO_STATUSES, null=True, blank=True)
    ),
    migrations.AddField("workflow", "undo_number", models.IntegerField(null=True)),
    migrations.AddIndex("step", where_set("queuety_step_undo", "workflow", "undo_mark", "number", column="undo_mark")),
    migrations.AddIndex(
        "step",
        models.Index(
            fields=["handler", "id"],
            condition=models.Q(kind="approval", status="running"),
            name="queuety_step_approval",
        ),
    ),
    migrations.AddIndex("workflow", where_set("queuety_run_parent", "parent", "id", column="parent")),
    migrations.AddIndex("workflow", where_set("queuety_run_root", "root_id", "id", column="root_id")),
    migrations.AddIndex(
        "workflow", where_set("queuety_run_undo", "undo_status", "name", "unique_key", column="undo_status")
    ),
    migrations.AddConstraint(
        "workflow",
        models.UniqueConstraint(
            fields=("parent_job_id",), condition=models.Q(parent_job_id__isnull=False), name="queuety_run_parent_job"
        ),
    ),
    migrations.AlterModelOptions(
        "workflow",
        {
            "base_manager_name": "objects",
            "default_permissions": ("view", "delete"),
            "permissions": [
                ("operate_workflow", "Can retry, cancel, pause, resume and wake workflow runs"),
                ("approve_workflow", "Can approve and reject workflow runs"),
                ("view_workflow_data", "Can view state, items, outputs and errors of workflow runs"),
            ],
            "verbose_name": "workflow run",
            "verbose_name_plural": "workflow runs",
        },
    ),
]

INBOX_AND_EVENTS = [
    migrations.CreateModel(
        "InboxEntry",
        [
            ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
            ("workflow", run_key("+")),
            ("verb", models.CharField(max_length=16)),
            ("job_id", models.BigIntegerField(null=True)),
            ("token", models.BigIntegerField(null=True)),
            ("size", models.BigIntegerField()),
            ("sent_us", models.BigIntegerField()),
            ("body", models.TextField(blank=True)),
        ],
        options={"base_manager_name": "objects", "default_permissions": ()},
    ),
    migrations.CreateModel(
        "Event",
        [
            ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
            ("workflow", run_key("events")),
            ("name", models.CharField("name", max_length=255)),
            ("idempotency_key", models.CharField("idempotency key", max_length=255, null=True, blank=True)),
            ("sent_us", models.BigIntegerField()),
            ("read_by", models.BigIntegerField(null=True)),
            ("stored_payload", models.TextField(blank=True)),
        ],
        options={"base_manager_name": "objects", "default_permissions": (), "ordering": ("id",)},
    ),
    migrations.AddIndex(
        "event",
        models.Index(
            fields=["workflow", "name", "id"], condition=models.Q(read_by__isnull=True), name="queuety_event_unread"
        ),
    ),
    migrations.AddConstraint(
        "event",
        models.UniqueConstraint(
            fields=("workflow", "idempotency_key"),
            condition=models.Q(idempotency_key__isnull=False),
            name="queuety_event_key",
        ),
    ),
]


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0001_initial")]

    operations = [
        migrations.RunPython(lock_tables, migrations.RunPython.noop, hints=HINTS),
        migrations.SeparateDatabaseAndState(
            database_operations=[migrations.RunPython(widen_tokens, migrations.RunPython.noop, hints=HINTS)],
            state_operations=[
                migrations.AlterField("job", "token", models.BigIntegerField(null=True)),
                migrations.AlterField("step", "workflow", run_key("steps", db_index=False, verbose_name="run")),
            ],
        ),
        migrations.AddField("job", "suspicion", models.IntegerField(null=True)),
        migrations.AddField("step", "waits_for", models.CharField(max_length=16, null=True)),
        migrations.AddField("step", "gate", models.TextField(null=True)),
        migrations.AddField("step", "state_bytes", models.BigIntegerField(null=True)),
        migrations.AddField("step", "stopping", models.TextField(null=True)),
        migrations.AlterField(
            "step", "unimportable_us", models.BigIntegerField(db_column="unimportable_since_us", null=True)
        ),
        migrations.AlterField(
            "step", "kind", models.CharField(choices=django_queuety.kinds.choices, max_length=16, verbose_name="kind")
        ),
        migrations.AddIndex("step", where_set("queuety_step_gate", "gate", "-priority", "served_us", column="gate")),
        migrations.AddField("ratelimit", "interval_us", models.BigIntegerField(db_default=0)),
        migrations.AddIndex(
            "ratelimit",
            models.Index(condition=models.Q(("line_us__gt", 0)), fields=["line_us"], name="queuety_rate_line"),
        ),
        migrations.AddField("worker", "trouble", models.TextField(blank=True)),
        migrations.AddField("worker", "stored_blockers", models.TextField(blank=True)),
        migrations.AlterModelOptions(
            "step",
            {
                "base_manager_name": "every",
                "default_manager_name": "every",
                "default_permissions": ("view",),
                "ordering": ("workflow_id", "number"),
                "verbose_name": "step",
                "verbose_name_plural": "steps",
            },
        ),
        migrations.AlterModelManagers("step", [("objects", VisitManager()), ("every", models.Manager())]),
        migrations.CreateModel(
            "Tombstone",
            [("step_id", models.BigIntegerField(primary_key=True, serialize=False)), ("jobs", models.IntegerField())],
            options={"base_manager_name": "dumped", "default_permissions": ()},
            managers=[("dumped", models.Manager())],
        ),
        migrations.CreateModel(
            "Approval",
            [],
            options={
                "proxy": True,
                "verbose_name": "approval",
                "verbose_name_plural": "approvals",
                "default_permissions": (),
            },
            bases=("django_queuety.step",),
            managers=[("objects", VisitManager()), ("every", models.Manager())],
        ),
        *TREES_AND_UNDO,
        *INBOX_AND_EVENTS,
        migrations.RunPython(fill_new_columns, migrations.RunPython.noop, hints=HINTS),
        migrations.RunPython(install_cascade, remove_cascade, hints=HINTS),
    ]

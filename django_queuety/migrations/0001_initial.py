import django.db.models.deletion
import django.db.models.manager
from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def tune_postgresql(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    if editor.connection.vendor != "postgresql":
        return
    # Room on each page lets a result or a count be written without touching an index.
    for table, fillfactor in (("job", 50), ("step", 70), ("workflow", 70)):
        editor.execute(f"ALTER TABLE django_queuety_{table} SET (fillfactor = {fillfactor})")
    with editor.connection.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)")
        has_lz4 = cursor.fetchone()
    # The default compression is several times slower, and large values are written under a run's lock.
    for table, column in (("workflow", "stored_state"), ("job", "stored_output"), ("job", "stored_item")):
        method = "COMPRESSION lz4" if has_lz4 else "STORAGE EXTERNAL"
        editor.execute(f"ALTER TABLE django_queuety_{table} ALTER {column} SET {method}")


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="RateLimit",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("next_us", models.BigIntegerField()),
                ("line_us", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Step",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("started_us", models.BigIntegerField(null=True)),
                ("finished_us", models.BigIntegerField(null=True)),
                ("number", models.IntegerField()),
                ("visit", models.IntegerField()),
                ("position", models.IntegerField()),
                ("name", models.CharField(max_length=255, verbose_name="name")),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("then", "then"),
                            ("parallel", "parallel"),
                            ("for_each", "for_each"),
                            ("reducer", "reducer"),
                            ("on_failure", "on_failure"),
                            ("signal", "signal"),
                        ],
                        max_length=16,
                        verbose_name="kind",
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("running", "running"),
                            ("succeeded", "succeeded"),
                            ("failed", "failed"),
                            ("cancelled", "cancelled"),
                        ],
                        max_length=16,
                        verbose_name="status",
                    ),
                ),
                ("handler", models.TextField(verbose_name="handler")),
                ("mode", models.CharField(max_length=16, verbose_name="mode")),
                ("quorum", models.IntegerField(null=True, verbose_name="quorum")),
                ("result_key", models.CharField(blank=True, max_length=300)),
                ("streams", models.BooleanField()),
                ("batch_size", models.IntegerField(null=True)),
                ("atomic", models.BooleanField()),
                ("total", models.IntegerField(verbose_name="total")),
                ("succeeded", models.IntegerField(verbose_name="succeeded")),
                ("failed", models.IntegerField(verbose_name="failed")),
                ("running", models.IntegerField(verbose_name="running")),
                ("winner_index", models.IntegerField(null=True)),
                ("result_bytes", models.BigIntegerField()),
                ("committed", models.IntegerField()),
                ("next_index", models.IntegerField()),
                ("expanded", models.IntegerField()),
                ("claims", models.IntegerField()),
                ("pool", models.CharField(max_length=16)),
                ("queue", models.CharField(max_length=255, verbose_name="queue")),
                ("priority", models.IntegerField(verbose_name="priority")),
                ("ready", models.BooleanField()),
                ("busy", models.BooleanField()),
                ("served_us", models.BigIntegerField()),
                ("wake_us", models.BigIntegerField(null=True)),
                ("not_before_us", models.BigIntegerField(null=True)),
                ("retry_us", models.BigIntegerField(null=True)),
                ("deadline_us", models.BigIntegerField(null=True)),
                ("unimportable_us", models.BigIntegerField(null=True)),
                ("leases", models.TextField()),
                ("causes", models.TextField()),
                ("error", models.TextField(blank=True, verbose_name="error")),
                ("argument", models.TextField(blank=True)),
            ],
            options={
                "verbose_name": "step",
                "verbose_name_plural": "steps",
                "ordering": ("workflow_id", "number"),
                "default_permissions": ("view",),
                "base_manager_name": "every",
            },
            managers=[
                ("objects", django.db.models.manager.Manager()),
                ("every", django.db.models.manager.Manager()),
            ],
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("host", models.CharField(max_length=255, verbose_name="host")),
                ("pid", models.IntegerField(verbose_name="process id")),
                ("stored_queues", models.TextField()),
                ("processes", models.IntegerField(verbose_name="processes")),
                ("threads", models.IntegerField(verbose_name="threads")),
                ("async_slots", models.IntegerField(verbose_name="async slots")),
                ("running", models.IntegerField(verbose_name="running")),
                ("stopping", models.BooleanField()),
                ("started_us", models.BigIntegerField()),
                ("heartbeat_us", models.BigIntegerField()),
                ("expires_us", models.BigIntegerField()),
            ],
            options={
                "verbose_name": "worker",
                "verbose_name_plural": "workers",
                "default_permissions": ("view",),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("started_us", models.BigIntegerField(null=True)),
                ("finished_us", models.BigIntegerField(null=True)),
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("index", models.IntegerField(verbose_name="index")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "waiting"),
                            ("running", "running"),
                            ("succeeded", "succeeded"),
                            ("failed", "failed"),
                            ("superseded", "superseded"),
                            ("cancelled", "cancelled"),
                        ],
                        max_length=16,
                        verbose_name="status",
                    ),
                ),
                ("token", models.IntegerField(null=True)),
                ("worker_id", models.BigIntegerField(null=True)),
                ("due_us", models.BigIntegerField(null=True)),
                ("failures", models.IntegerField(db_default=0)),
                ("losses", models.IntegerField(db_default=0)),
                ("deferrals", models.IntegerField(db_default=0)),
                ("interruptions", models.IntegerField(db_default=0)),
                ("abandonments", models.IntegerField(db_default=0)),
                ("cause", models.BigIntegerField(null=True)),
                ("error_type", models.TextField(db_default="", verbose_name="error type")),
                ("error_message", models.TextField(db_default="", verbose_name="error message")),
                ("stored_item", models.TextField()),
                ("stored_output", models.TextField(null=True)),
                (
                    "step",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="jobs",
                        to="django_queuety.step",
                        verbose_name="step",
                    ),
                ),
            ],
            options={
                "verbose_name": "job",
                "verbose_name_plural": "jobs",
                "ordering": ("id",),
                "default_permissions": ("view",),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("started_us", models.BigIntegerField(null=True)),
                ("finished_us", models.BigIntegerField(null=True)),
                ("number", models.IntegerField(verbose_name="attempt")),
                ("counted", models.BooleanField()),
                ("worker_id", models.BigIntegerField(null=True)),
                ("error_type", models.TextField(verbose_name="error type")),
                ("error_message", models.TextField(verbose_name="error message")),
                ("place", models.TextField(blank=True, verbose_name="place")),
                ("traceback", models.TextField(blank=True, verbose_name="traceback")),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="attempts",
                        to="django_queuety.job",
                    ),
                ),
                (
                    "step",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="django_queuety.step",
                    ),
                ),
            ],
            options={
                "verbose_name": "attempt",
                "verbose_name_plural": "attempts",
                "ordering": ("id",),
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Workflow",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=255, verbose_name="name")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("running", "running"),
                            ("paused", "paused"),
                            ("completed", "completed"),
                            ("failed", "failed"),
                            ("cancelled", "cancelled"),
                        ],
                        max_length=16,
                        verbose_name="status",
                    ),
                ),
                (
                    "idempotency_key",
                    models.CharField(blank=True, max_length=255, null=True, verbose_name="idempotency key"),
                ),
                ("unique_key", models.CharField(blank=True, max_length=255, null=True, verbose_name="unique key")),
                ("created_at", models.DateTimeField(verbose_name="created")),
                ("finished_at", models.DateTimeField(blank=True, null=True, verbose_name="finished")),
                ("error", models.TextField(blank=True, verbose_name="error")),
                ("uid", models.CharField(max_length=32)),
                ("current_number", models.IntegerField()),
                ("step_count", models.IntegerField()),
                ("visits", models.IntegerField()),
                ("cleanup", models.CharField(blank=True, max_length=16)),
                ("revision", models.BigIntegerField()),
                ("definition", models.TextField()),
                ("stored_state", models.TextField()),
            ],
            options={
                "verbose_name": "workflow run",
                "verbose_name_plural": "workflow runs",
                "permissions": [
                    ("operate_workflow", "Can retry, cancel, pause and resume workflow runs"),
                    ("view_workflow_data", "Can view state, items, outputs and errors of workflow runs"),
                ],
                "default_permissions": ("view", "delete"),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["status", "id"], name="queuety_run_status"),
                    models.Index(fields=["name", "id"], name="queuety_run_name"),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("idempotency_key__isnull", False)),
                        fields=("name", "idempotency_key"),
                        name="queuety_run_idempotency_key",
                    ),
                    models.UniqueConstraint(
                        condition=models.Q(("status__in", ("running", "paused")), ("unique_key__isnull", False)),
                        fields=("name", "unique_key"),
                        name="queuety_run_unique_key",
                    ),
                ],
            },
        ),
        migrations.AddField(
            model_name="step",
            name="workflow",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="steps",
                to="django_queuety.workflow",
                verbose_name="run",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("due_us__isnull", False)), fields=["step", "due_us", "id"], name="queuety_job_due"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(condition=models.Q(("cause__isnull", False)), fields=["id"], name="queuety_job_failed"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("cause__isnull", False)), fields=["cause", "id"], name="queuety_job_cause"
            ),
        ),
        migrations.AddIndex(
            model_name="step",
            index=models.Index(
                condition=models.Q(("ready", True)),
                fields=["pool", "-priority", "served_us"],
                name="queuety_step_ready",
            ),
        ),
        migrations.AddIndex(
            model_name="step",
            index=models.Index(
                condition=models.Q(("ready", True)),
                fields=["queue", "pool", "-priority", "served_us"],
                name="queuety_step_queue",
            ),
        ),
        migrations.AddIndex(
            model_name="step",
            index=models.Index(
                condition=models.Q(("wake_us__isnull", False)), fields=["wake_us"], name="queuety_step_wake"
            ),
        ),
        migrations.AddIndex(
            model_name="step",
            index=models.Index(condition=models.Q(("busy", True)), fields=["queue"], name="queuety_step_busy"),
        ),
        migrations.AddConstraint(
            model_name="step",
            constraint=models.UniqueConstraint(fields=("workflow", "number"), name="queuety_step_number"),
        ),
        migrations.RunPython(tune_postgresql, migrations.RunPython.noop, hints={"model_name": "workflow"}),
    ]

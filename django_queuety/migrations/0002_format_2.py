from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

import django_queuety.kinds


def widen_tokens(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    """Changing the column's type would rewrite the table. SQLite's integers are wide already."""
    if editor.connection.vendor == "postgresql":
        editor.execute("ALTER TABLE django_queuety_job DROP COLUMN token, ADD COLUMN token bigint")


class Migration(migrations.Migration):
    dependencies = [("django_queuety", "0001_initial")]

    operations = [
        migrations.SeparateDatabaseAndState(
            database_operations=[migrations.RunPython(widen_tokens, migrations.RunPython.noop)],
            state_operations=[migrations.AlterField("job", "token", models.BigIntegerField(null=True))],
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
        migrations.AddIndex(
            "step",
            models.Index(
                condition=models.Q(("gate__isnull", False)),
                fields=["gate", "-priority", "served_us"],
                name="queuety_step_gate",
            ),
        ),
        migrations.AddField("ratelimit", "interval_us", models.BigIntegerField(db_default=0)),
        migrations.AddIndex(
            "ratelimit",
            models.Index(condition=models.Q(("line_us__gt", 0)), fields=["line_us"], name="queuety_rate_line"),
        ),
        migrations.AddField("worker", "trouble", models.TextField(blank=True)),
        migrations.AddField("worker", "stored_blockers", models.TextField(blank=True)),
    ]

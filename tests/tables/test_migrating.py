import importlib

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from django_queuety import cancel_workflow, send_event
from django_queuety.testing import drain
from tests.support.databases import sql, stored_rows
from tests.tables import flows

LATER_MIGRATION = """
from django.db import migrations, models

class Migration(migrations.Migration):
    dependencies = [("django_queuety", {latest!r})]
    operations = [
        migrations.AlterField(model, "status", models.CharField(max_length=20)) for model in ("workflow", "step", "job")
    ]
"""


def schema():
    """The names of everything in the database that has the app's name in its own."""
    if connection.vendor == "sqlite":
        names = sql("SELECT name FROM sqlite_master UNION ALL SELECT name FROM sqlite_sequence")
    else:
        names = sql(
            "SELECT relname FROM pg_class UNION SELECT proname FROM pg_proc UNION SELECT tgname FROM pg_trigger"
        )
    return {name for (name,) in names if "queuety" in name}


def run_and_delete():
    run = flows.summed.dispatch({"items": [1, "no"]})
    flows.clan.dispatch({"items": [[1]]})
    drain()
    assert run.wait(0).status == "failed"
    sql("DELETE FROM django_queuety_workflow WHERE parent_id IS NULL")
    assert not stored_rows()


def test_the_migrations_match_the_models(db):
    call_command("makemigrations", "django_queuety", check=True, verbosity=0)
    flows.summed.dispatch({"items": [1]})
    historical = MigrationLoader(connection).project_state().apps
    assert historical.get_model("django_queuety", "Step").objects.count() == 1


def test_migrating_to_zero_leaves_nothing_and_forwards_works_again(empty_database):
    call_command("migrate", "django_queuety", verbosity=0)
    flows.summed.dispatch({"items": [1, "no"]})
    flows.paced.dispatch({"items": [1, 2]})
    tree = flows.listeners.dispatch({"items": [1, 2]})
    drain()
    send_event(tree.children.earliest("pk"), "go")
    cancel_workflow(tree)
    flows.summed.dispatch({"items": [1]})
    call_command("migrate", "django_queuety", "zero", verbosity=0)
    assert not schema()
    call_command("migrate", "django_queuety", verbosity=0)
    run_and_delete()


def test_going_back_to_format_1_is_refused_while_a_run_needs_format_2(empty_database):
    call_command("migrate", "django_queuety", verbosity=0)
    flows.summed.dispatch({"items": [1]})
    tree = flows.listeners.dispatch({"items": [1]})
    with pytest.raises(CommandError, match=f"run {tree.pk} has child runs, waits or undos"):
        call_command("migrate", "django_queuety", "0001", verbosity=0)
    tree.delete()
    call_command("migrate", "django_queuety", "0001", verbosity=0)
    call_command("migrate", "django_queuety", verbosity=0)
    assert drain() > 0


def test_a_database_without_migrations_deletes_whole_runs(empty_database, settings):
    settings.MIGRATION_MODULES = {"django_queuety": None}
    call_command("migrate", run_syncdb=True, verbosity=0)
    run_and_delete()


@pytest.mark.sqlite
def test_a_later_migration_may_make_the_tables_again(empty_database, tmp_path, monkeypatch):
    call_command("migrate", "django_queuety", verbosity=0)
    [(latest,)] = sql("SELECT max(name) FROM django_migrations WHERE app = 'django_queuety'")
    (tmp_path / "9999_later.py").write_text(LATER_MIGRATION.format(latest=latest))
    # Django reloads the package, which would undo a change to its path.
    monkeypatch.setattr("django.db.migrations.loader.reload", lambda module: module)
    package = importlib.import_module("django_queuety.migrations")
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    call_command("migrate", "django_queuety", "9999", verbosity=0)
    run_and_delete()

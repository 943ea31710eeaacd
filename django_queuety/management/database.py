from django.core.management.base import CommandError
from django.db import Error
from django.db.migrations.executor import MigrationExecutor

from django_queuety import db


def require_tables() -> None:
    """Say in one line if the database cannot be reached, or lacks this app's migrations."""
    connection = db.connection()
    try:
        executor = MigrationExecutor(connection)
        unapplied = executor.migration_plan(executor.loader.graph.leaf_nodes("django_queuety"))
    except Error as error:
        raise CommandError(f"Cannot use database {connection.alias!r}: {' '.join(str(error).split())}") from error
    if unapplied:
        option = "" if connection.alias == "default" else f" --database {connection.alias}"
        raise CommandError(
            f"django_queuety's tables are missing or out of date. Run `manage.py migrate{option}` first."
        )

"""The Django project in which this app is measured."""

import os

import django
import psutil
from django.core.management import call_command


def set_up() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.site.settings"
    django.setup()


def migrate() -> None:
    call_command("migrate", run_syncdb=True, verbosity=0)


def server_pids() -> list[int]:
    """The process that PostgreSQL's others descend from. SQLite has none."""
    from django.db import connection

    if connection.vendor != "postgresql":
        return []
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return [psutil.Process(*cursor.fetchone()).ppid()]

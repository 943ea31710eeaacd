import logging
import time
from typing import NoReturn

from django.core.management.base import CommandError
from django.db import Error, OperationalError
from django.db.migrations.executor import MigrationExecutor

from django_queuety import db
from django_queuety.text import printable
from django_queuety.worker.janitor import catching_stop_signals

logger = logging.getLogger("django_queuety")

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
_REMINDER_SECONDS = 60


class Unreachable(CommandError):
    """The database gave no connection, which may pass."""


class _Stopped(BaseException):
    """It is not an Exception, so that it also ends a driver's attempt to connect."""


def require_tables() -> None:
    """Say in one line if the database cannot be reached, or lacks this app's migrations."""
    connection = db.connection()
    try:
        executor = MigrationExecutor(connection)
        unapplied = executor.migration_plan(executor.loader.graph.leaf_nodes("django_queuety"))
    except Error as error:
        kind = Unreachable if isinstance(error, OperationalError) else CommandError
        raise kind(f"Cannot use database {connection.alias!r}: {' '.join(str(error).split())}") from error
    if unapplied:
        option = "" if connection.alias == "default" else f" --database {connection.alias}"
        raise CommandError(
            f"django_queuety's tables are missing or out of date. Run `manage.py migrate{option}` first."
        )


def wait_for_tables() -> bool:
    """As `require_tables`, but wait for a database that cannot be reached. False if a signal ends the wait."""

    def stop(number: int, frame: object) -> NoReturn:
        raise _Stopped

    try:
        with catching_stop_signals(stop):
            _keep_trying()
    except _Stopped:
        return False
    return True


def _keep_trying() -> None:
    pause, remind_at = _FIRST_PAUSE_SECONDS, time.monotonic()
    while True:
        try:
            return require_tables()
        except Unreachable as error:
            if time.monotonic() >= remind_at:
                remind_at = time.monotonic() + _REMINDER_SECONDS
                logger.warning("Waiting for the database. %s", printable(str(error)))
        db.connection().close()
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

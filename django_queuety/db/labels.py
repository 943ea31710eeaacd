"""A worker's mark on its connections to PostgreSQL, by which the others end its transactions when it goes silent."""

import logging
from typing import Any

import psycopg
from django.db import Error
from psycopg.sql import quote

from django_queuety.db.poolers import Path
from django_queuety.db.session import Session
from django_queuety.db.wire import Wire
from django_queuety.text import printable, summary_of

logger = logging.getLogger("django_queuety")

_KEPT_CHARACTERS = 40  # Of the project's own `application_name`, which holds 63 with the tag.
# Everyone may see that a transaction has written or locked rows, but only some may see when it began.
_OPEN = (
    "FROM pg_stat_activity WHERE right(application_name, length(:tag)) = :tag"
    " AND (xact_start IS NOT NULL OR backend_xid IS NOT NULL) AND pid <> pg_backend_pid()"
)


def apply(wire: Wire, worker: int) -> None:
    """Label the session only if it is surely ours. On a shared one, a label would get others' transactions ended."""
    if wire.is_workers:  # A pool may hand out the same connection again.
        return
    wire.is_workers, driver = True, wire.connection
    name = (driver.info.parameter_status("application_name") or "")[:_KEPT_CHARACTERS]
    assignment = f"application_name = {quote(f'{name} {_tag(worker)}'.lstrip(), driver)}"
    if wire.path is Path.STRAIGHT:
        wire.send_all([(f"SET {assignment}", {})])
    else:
        wire.transaction_label = f"SET LOCAL {assignment}"
        _label_handlers_transactions(wire)


def _label_handlers_transactions(wire: Wire) -> None:
    driver, label = wire.connection, wire.transaction_label

    def label_if_first(query: object) -> None:
        if not driver.autocommit and wire.is_idle and query != label:
            with psycopg.ClientCursor(driver) as cursor:
                cursor.execute(label)

    class Cursor(driver.cursor_factory):  # type: ignore[name-defined, misc]
        __slots__ = ()

        def execute(self, query: Any, *arguments: Any, **options: Any) -> Any:
            label_if_first(query)
            return super().execute(query, *arguments, **options)

        def executemany(self, query: Any, *arguments: Any, **options: Any) -> Any:
            label_if_first(query)
            return super().executemany(query, *arguments, **options)

    driver.cursor_factory = Cursor


def end_transactions(session: Session, worker: int) -> None:
    """It raises only for an outage. What it has no right to end is logged."""
    # A connection belongs to the user that logged in, and an assumed role has none of that user's rights. Where each
    # worker has a user of its own, it is the role that may have been given the right to end the others'.
    failures = []
    for as_login in (True, False):
        try:
            with session.transaction():
                if as_login:
                    session.defer("SET LOCAL ROLE NONE")
                session.defer(f"SELECT pg_terminate_backend(pid) {_OPEN}", tag=_tag(worker))
        except Error as error:
            if session.is_outage(error):
                raise
            failures.append(error)
        else:
            return
    logger.warning(
        "Could not end a silent worker's transactions, so their locks stay until it wakes or its connections close. "
        "Workers that log in as different users need the role pg_signal_backend: %s",
        printable(summary_of(failures.pop())),
    )


def _tag(worker: int) -> str:
    return f"queuety-{worker:012x}"

"""Readying a child's process for jobs that use the database."""

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from django_queuety import db, start_context
from django_queuety.db.reuse import reusable_class


def tune(worker: int) -> None:
    """Call once in each of a worker's processes, after `django.setup()`, which may already have connected."""
    for wrapper in connections.all():
        wrapper.close()
        if wrapper.settings_dict["OPTIONS"].get("pool") and hasattr(wrapper, "close_pool"):
            wrapper.close_pool()
        # Every thread's wrapper is made from this same dict.
        wrapper.settings_dict.update(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=True)
        if wrapper.vendor in db.VENDORS:
            db.session_class(wrapper).tune_for_worker(wrapper)

    def prepare(connection: BaseDatabaseWrapper, **kwargs: object) -> None:
        reusable_class(connection).prepare(connection)  # Threads that a handler starts open their own.
        if connection.alias == db.alias():
            db.session_class(connection)(connection, owned=False).label(worker)

    connection_created.disconnect(dispatch_uid=__name__)
    connection_created.connect(prepare, weak=False, dispatch_uid=__name__)
    start_context.remember()

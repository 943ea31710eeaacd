"""Handlers' database connections: kept between jobs, and never handed over dead."""

from contextlib import suppress

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from django_queuety import db

_TRUSTED_US = 20_000  # A connection that served a job this recently is not checked again.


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

    def label(connection: BaseDatabaseWrapper, **kwargs: object) -> None:
        if connection.alias == db.alias():
            db.session_class(connection)(connection, owned=False).label(worker)

    connection_created.disconnect(dispatch_uid=__name__)
    connection_created.connect(label, weak=False, dispatch_uid=__name__)


class ThreadConnections:
    """Those of the thread that makes this."""

    def __init__(self) -> None:
        self._wrappers = list(connections.all())
        self._used_us = 0

    def before_job(self, now: int) -> None:
        """Have Django check each connection at the job's first query. Another thread may call this."""
        doubt = now - self._used_us > _TRUSTED_US
        for wrapper in self._wrappers:
            if wrapper.connection is not None:
                if (doubt or wrapper.errors_occurred) and not wrapper.in_atomic_block:
                    wrapper.health_check_done = False
                wrapper.queries_log.clear()  # DEBUG=True fills it.

    def after_job(self, started_us: int) -> None:
        """Roll back whatever transaction the handler left open."""
        self._used_us = started_us
        for position, wrapper in enumerate(self._wrappers):
            if wrapper.connection is None:
                continue
            if wrapper.in_atomic_block or wrapper.autocommit != wrapper.settings_dict["AUTOCOMMIT"]:
                with suppress(Error):
                    wrapper.close()
                del connections[wrapper.alias]
                self._wrappers[position] = connections[wrapper.alias]
            elif wrapper.errors_occurred:
                with suppress(Error):
                    wrapper.close_if_unusable_or_obsolete()

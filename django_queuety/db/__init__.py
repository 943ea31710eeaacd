"""The only code that knows the database's vendor."""

from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from django_queuety.db.session import Busy, Session
from django_queuety.db.sqlite import SQLiteSession

__all__ = ["VENDORS", "Busy", "Session", "alias", "borrow", "connection", "open_session", "route_as", "session_class"]

VENDORS = ("postgresql", "sqlite")


_routed: type[Model]


def route_as(model: type[Model]) -> None:
    """Name the model that stands for the whole app when the routers are asked. `models` calls this once."""
    global _routed
    _routed = model


def alias() -> str:
    """The database that the routers pick for writing the app's models. Everything reads from it too."""
    return router.db_for_write(_routed)


def connection() -> BaseDatabaseWrapper:
    return connections[alias()]


def session_class(wrapper: BaseDatabaseWrapper) -> type[Session]:
    if wrapper.vendor == "sqlite":
        return SQLiteSession
    if wrapper.vendor == "postgresql":
        # Imported here, so that a project on SQLite never loads the driver.
        from django_queuety.db.postgresql import PostgreSQLSession

        return PostgreSQLSession
    raise ImproperlyConfigured(
        f"django_queuety needs PostgreSQL or SQLite, but database {wrapper.alias!r} is {wrapper.display_name}."
    )


def borrow() -> Session:
    """A session on the calling thread's connection, inside whatever transaction is open there."""
    wrapper = connection()
    return session_class(wrapper)(wrapper, owned=False)


def open_session() -> Session:
    """A session on a new connection, which never enters a pool. The caller must close it."""
    wrapper = connections.create_connection(alias())
    kind = session_class(wrapper)
    kind.make_own(wrapper)
    return kind(wrapper, owned=True)

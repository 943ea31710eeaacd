"""Connections that serve one job after another, and are as good as new for each."""

from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety.db.reuse.base import ReusableConnection, Settings

__all__ = ["ReusableConnection", "Settings", "reusable_class"]


def reusable_class(wrapper: BaseDatabaseWrapper) -> type[ReusableConnection]:
    # Each is imported here, so that a project never loads a driver that it does not use.
    if wrapper.vendor == "sqlite":
        from django_queuety.db.reuse.sqlite import ReusableSQLite

        return ReusableSQLite
    if wrapper.vendor == "postgresql" and wrapper.Database.__name__ == "psycopg":  # type: ignore[attr-defined]
        from django_queuety.db.reuse.postgresql import ReusablePostgreSQL

        return ReusablePostgreSQL
    return ReusableConnection

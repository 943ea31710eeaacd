"""System checks. None opens a database connection."""

from importlib import import_module
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import Error
from django.core.exceptions import ImproperlyConfigured
from django.utils.version import get_version_tuple

from django_queuety import conf, db

TAG = "queuety"

_OLDEST_SQLITE = "3.35"  # For RETURNING.
_OLDEST_PSYCOPG = "3.2.10"  # As in pyproject.toml.


def check_admin(**kwargs: Any) -> list[Error]:
    if not apps.is_installed("django.contrib.admin") or apps.is_installed("admin_extra_buttons"):
        return []
    return [
        Error(
            "django_queuety's admin pages need the app 'admin_extra_buttons'.",
            hint="Add 'admin_extra_buttons' to INSTALLED_APPS.",
            id="django_queuety.E001",
        )
    ]


def check_settings(**kwargs: Any) -> list[Error]:
    try:
        given = conf.given()
    except ImproperlyConfigured as error:
        return [Error(str(error), hint="Write it as QUEUETY = {'WORKER_TIMEOUT': 30}.", id="django_queuety.E002")]
    errors = []
    for key, value in given.items():
        try:
            conf.clean(key, value)
        except ImproperlyConfigured as error:
            if key in conf.KEYS:
                hint = "Correct the value, or remove the key to use its default."
                errors.append(Error(str(error), hint=hint, id="django_queuety.E004"))
            else:
                errors.append(Error(str(error), hint="Correct the key, or remove it.", id="django_queuety.E003"))
    return errors


def check_tenants(**kwargs: Any) -> list[Error]:
    """With django-tenants, workers read the public schema alone, so a tenant's own tables would never be served."""
    tenant_apps = list(getattr(settings, "TENANT_APPS", ()))
    if getattr(settings, "HAS_MULTI_TYPE_TENANTS", False):
        public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
        kinds = getattr(settings, "TENANT_TYPES", {})
        tenant_apps += [app for name, kind in kinds.items() if name != public for app in kind.get("APPS", ())]
    if not any(app.partition(".")[0] == "django_queuety" for app in tenant_apps):
        return []
    return [
        Error(
            "django_queuety is in TENANT_APPS, but it belongs in SHARED_APPS. "
            "Workers read the public schema, so a run that is dispatched in a tenant's schema would never start.",
            hint="List it in SHARED_APPS alone, and put the tenant's schema name in each run's state.",
            id="django_queuety.E008",
        )
    ]


def check_database(**kwargs: Any) -> list[Error]:
    connection = db.connection()
    if connection.vendor not in db.VENDORS:
        return [
            Error(
                f"django_queuety needs PostgreSQL or SQLite, but database {connection.alias!r} "
                f"has ENGINE {connection.settings_dict['ENGINE']!r}.",
                hint="Change the ENGINE, or add such a database and a router that sends the app there.",
                id="django_queuety.E005",
            )
        ]
    return _check_sqlite() if connection.vendor == "sqlite" else _check_psycopg()


def _check_sqlite() -> list[Error]:
    import sqlite3  # Some builds of Python lack it, and a project on PostgreSQL does not need it.

    if get_version_tuple(sqlite3.sqlite_version) >= get_version_tuple(_OLDEST_SQLITE):
        return []
    return [
        Error(
            f"django_queuety needs SQLite {_OLDEST_SQLITE} or later, but Python has {sqlite3.sqlite_version}.",
            hint="Upgrade the system's SQLite library, or use PostgreSQL.",
            id="django_queuety.E006",
        )
    ]


def _check_psycopg() -> list[Error]:
    # The driver that Django chose. It falls back on psycopg2 when psycopg cannot be imported.
    driver = import_module("django.db.backends.postgresql.base").Database
    version = driver.__version__.split()[0]
    if get_version_tuple(version) >= get_version_tuple(_OLDEST_PSYCOPG):
        return []
    return [
        Error(
            f"django_queuety needs psycopg {_OLDEST_PSYCOPG} or later, but Django uses {driver.__name__} {version}.",
            hint=f"Run: pip install 'psycopg[binary]>={_OLDEST_PSYCOPG}'",
            id="django_queuety.E007",
        )
    ]

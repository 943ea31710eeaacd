from collections.abc import Callable
from typing import Any

from django.apps import AppConfig, apps
from django.core.checks import Tags, register
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.translation import gettext_lazy as _

from django_queuety import checks, db, start_context
from django_queuety.db.sqlite import begin_immediately


class QueuetyConfig(AppConfig):
    name = "django_queuety"
    verbose_name = _("Workflows")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from django_queuety.store import cascade, going_back, loading  # They import the models.

        pre_migrate.connect(going_back.before_migrate, sender=self)
        pre_migrate.connect(cascade.before_migrate, sender=self)
        post_migrate.connect(cascade.after_migrate, sender=self)
        loading.connect()
        register(checks.check_admin, Tags.admin)
        register(checks.check_settings, checks.TAG)
        register(checks.check_database, checks.TAG)
        register(checks.check_tenants, checks.TAG)
        _after_start_up(self, start_context.remember)
        connection_created.connect(_share_with_workers)
        for connection in connections.all(initialized_only=True):
            _share_with_workers(connection)


def _after_start_up(config: AppConfig, function: Callable[[], None]) -> None:
    """Call `function` once every app is ready. Django has no signal for that."""
    *_others, last = apps.get_app_configs()
    if last is config:
        function()
        return
    ready = last.ready

    def ready_and_call() -> None:
        del last.ready
        ready()
        function()

    last.ready = ready_and_call  # type: ignore[method-assign]


def _share_with_workers(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    if connection.vendor == "sqlite" and connection.alias == db.alias():
        begin_immediately(connection)

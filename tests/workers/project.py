"""What real projects do at start-up. A worker has whichever of these its test asks for with `project(...)`."""

import time
from datetime import timedelta

from django.apps import AppConfig
from django.conf import settings
from django.db import connection
from django.utils import timezone
from django.utils.module_loading import import_string

from django_queuety import signals

SKEW = timedelta(hours=3)


def project(*receivers, at_start=(), **others):
    """Settings for `worker(settings=...)`. The receivers are connected to `workflow_completed`, in this order."""
    return {
        "INSTALLED_APPS": [*settings.INSTALLED_APPS, f"{__name__}.ProjectConfig"],
        "PROJECT_RECEIVERS": [f"{receiver.__module__}.{receiver.__name__}" for receiver in receivers],
        "PROJECT_AT_START": [function.__name__ for function in at_start],
        **others,
    }


class ProjectConfig(AppConfig):
    name = "tests.workers"

    def ready(self):
        for name in settings.PROJECT_AT_START:
            globals()[name]()
        for path in settings.PROJECT_RECEIVERS:
            signals.workflow_completed.connect(import_string(path))


def query():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")


def skew_clock():
    seconds, nanoseconds, now = time.time, time.time_ns, timezone.now
    time.time = lambda: seconds() + SKEW.total_seconds()
    time.time_ns = lambda: nanoseconds() + SKEW.seconds * 10**9
    timezone.now = lambda: now() + SKEW


class Router:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "primary"

    def allow_relation(self, first, second, **hints):
        return True

"""The Django project in which this app is measured."""

import os

import django
from django.core.management import call_command


def set_up() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.site.settings"
    django.setup()


def migrate() -> None:
    call_command("migrate", run_syncdb=True, verbosity=0)

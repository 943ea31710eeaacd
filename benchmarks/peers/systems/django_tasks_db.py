"""django-tasks-db. It has no join: a plan task enqueues the branches, and the caller sums their stored results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dj_database_url
import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import transaction
from django.tasks import task

from benchmarks.measure import Runner, branch_work, total
from benchmarks.peers.systems import SHAPE, URL, peer_workers

# A worker runs this file as `__main__`, then imports it again by name to find the tasks.
if not settings.configured:
    settings.configure(
        DATABASES={"default": dj_database_url.parse(URL, conn_max_age=None)},  # At 0 it reconnects for every task.
        INSTALLED_APPS=["django_tasks_db"],
        TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
    )
    django.setup()


@task
def plan(branches: int, sleep: float) -> list[str]:
    with transaction.atomic():
        return [branch.enqueue(index, sleep).id for index in range(branches)]


@task
def branch(index: int, sleep: float) -> dict[str, int]:
    return branch_work(index, sleep)


def results(ids: list[str]) -> list[Any]:
    done = apps.get_model("django_tasks_database.DBTaskResult").objects.successful()
    for wanted in (ids[-1:], ids):  # The cheap check first: only the last task.
        while len(values := list(done.filter(id__in=wanted).values_list("return_value", flat=True))) < len(wanted):
            time.sleep(0.002 if SHAPE == "latency" else 0.05)
    return values


def run_all(runs: int, branches: int, sleep: float) -> list[int]:
    plans = [plan.enqueue(branches, sleep).id for _ in range(runs)]
    return [total(results(ids)) for ids in results(plans)]


@contextmanager
def serve() -> Iterator[Runner]:
    call_command("migrate", verbosity=0)
    with peer_workers():
        yield run_all


if __name__ == "__main__":
    call_command("db_worker", interval=0.005, startup_delay=False, reload=False, verbosity=0)

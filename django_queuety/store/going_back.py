"""Refusing to migrate back to format 1 while runs need what it cannot hold."""

from typing import Any

from django.core.management import CommandError
from django.db import router
from django.db.migrations import Migration

from django_queuety.models import Workflow

_FORMAT_1, _FORMAT_2 = ("django_queuety", "0001_initial"), ("django_queuety", "0002_format_2")
# In a definition's JSON, users' text has its quotes escaped, so it cannot match.
_USES_FORMAT_2 = r'"(workflow|undo)":\{|"kind":"(sleep|event|approval)"|"is_awaited":true'


def before_migrate(using: str, plan: list[tuple[Migration, bool]] | None = None, **kwargs: Any) -> None:
    """`migrate zero` is let through, since whoever runs that means to lose every run."""
    undone = {(migration.app_label, migration.name) for migration, backwards in plan or () if backwards}
    if _FORMAT_2 not in undone or _FORMAT_1 in undone or not router.allow_migrate_model(using, Workflow):
        return
    runs = Workflow.objects.using(using).filter(definition__regex=_USES_FORMAT_2).order_by("pk")
    if (run_id := runs.values_list("pk", flat=True).first()) is not None:
        raise CommandError(
            f"Cannot migrate django_queuety back: run {run_id} has child runs, waits or undos, which the older tables "
            "cannot hold. Let such runs end and delete them first."
        )

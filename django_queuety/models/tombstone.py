from typing import Any

from django.db import models
from django.db.models import Exists, OuterRef

from django_queuety.models.step import Step


class _NothingManager(models.Manager["Tombstone"]):
    def get_queryset(self) -> "models.QuerySet[Tombstone]":
        return super().get_queryset().none()


class Tombstone(models.Model):
    """A pruned step whose jobs and attempts have yet to be swept away. See `store.prune`."""

    step_id = models.BigIntegerField(primary_key=True)
    jobs = models.IntegerField()  # Its jobs before this index may still have rows.

    # `dumpdata` reads this manager. A dump holds none of the jobs, so it must hold no tombstone either.
    dumped = _NothingManager()
    every = models.Manager["Tombstone"]()

    class Meta:
        base_manager_name = "dumped"
        default_permissions = ()

    def __str__(self) -> str:
        return f"Tombstone of step {self.step_id}"

    @classmethod
    def step_ids(cls) -> "models.QuerySet[Tombstone, Any]":
        """A subquery for the steps that are still gone. A restore may have put others back."""
        return cls.every.filter(~Exists(Step.every.filter(pk=OuterRef("pk")))).values("pk")

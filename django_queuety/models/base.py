from datetime import datetime
from typing import TypeVar

from django.db import models

from django_queuety import db
from django_queuety.db.table import MomentField
from django_queuety.units import to_datetime

M = TypeVar("M", bound=models.Model)


class WriteAliasManager(models.Manager[M]):
    """Reads from the database that is written to: a replica would show runs that are stale or missing."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or db.alias())


class Timed(models.Model):
    started_us = MomentField(null=True)
    finished_us = MomentField(null=True)

    class Meta:
        abstract = True

    @property
    def started_at(self) -> datetime | None:
        return None if self.started_us is None else to_datetime(self.started_us)

    @property
    def finished_at(self) -> datetime | None:
        return None if self.finished_us is None else to_datetime(self.finished_us)

import json

from django.db import models
from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from django_queuety import blockers
from django_queuety.blockers import Blocker
from django_queuety.db.table import MomentField
from django_queuety.models.base import WriteAliasManager
from django_queuety.models.fields import ExactCharField, ExactTextField


class Worker(models.Model):
    """One running `queuety_worker` command. It is live while the database's clock is before `expires_us`."""

    id = models.BigIntegerField(primary_key=True)
    host = ExactCharField(_("host"), max_length=255)
    pid = models.IntegerField(_("process id"))
    stored_queues = ExactTextField()
    processes = models.IntegerField(_("processes"))
    threads = models.IntegerField(_("threads"))  # In each process, as is the next.
    async_slots = models.IntegerField(_("async slots"))
    running = models.IntegerField(_("running"))  # Jobs in hand at the last heartbeat.
    stopping = models.BooleanField()  # It is shutting down, and takes no more work.
    started_us = MomentField()
    heartbeat_us = MomentField()
    expires_us = MomentField()
    # Why it cannot record results, or empty. It has no default, so a worker of format 1 can send no heartbeat.
    trouble = ExactTextField(blank=True)
    stored_blockers = ExactTextField(blank=True)  # JSON: the jobs that keep one of its processes from answering.

    objects = WriteAliasManager["Worker"]()

    class Meta:
        verbose_name = _("worker")
        verbose_name_plural = _("workers")
        base_manager_name = "objects"
        default_permissions = ("view",)

    def __str__(self) -> str:
        return f"{self.host}:{self.pid}"

    @property
    def queues(self) -> list[str]:
        """The queues that it serves. Empty means all."""
        return list(json.loads(self.stored_queues))

    @property
    def blockers(self) -> list[Blocker]:
        return blockers.load(self.stored_blockers)


class RateLimit(models.Model):
    """The gate of one `rate_key`."""

    id = ExactTextField(primary_key=True)
    next_us = MomentField()  # No job starts before this.
    line_us = MomentField()  # When the head of its line is next called. It is 0 or less while there is no line.
    interval_us = models.BigIntegerField(db_default=0)  # The time between two starts, for the last step in line.

    objects = WriteAliasManager["RateLimit"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = [models.Index(fields=["line_us"], condition=Q(line_us__gt=0), name="queuety_rate_line")]

    def __str__(self) -> str:
        return self.id

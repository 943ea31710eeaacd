import json

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_queuety.models.base import WriteAliasManager


class Worker(models.Model):
    """One running `queuety_worker` command. It is live while the database's clock is before `expires_us`."""

    id = models.BigIntegerField(primary_key=True)
    host = models.CharField(_("host"), max_length=255)
    pid = models.IntegerField(_("process id"))
    stored_queues = models.TextField()
    processes = models.IntegerField(_("processes"))
    threads = models.IntegerField(_("threads"))  # In each process, as is the next.
    async_slots = models.IntegerField(_("async slots"))
    running = models.IntegerField(_("running"))  # Jobs in hand at the last heartbeat.
    stopping = models.BooleanField()  # It is shutting down, and takes no more work.
    started_us = models.BigIntegerField()
    heartbeat_us = models.BigIntegerField()
    expires_us = models.BigIntegerField()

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


class RateLimit(models.Model):
    """The pace of one `rate_key`."""

    id = models.TextField(primary_key=True)
    next_us = models.BigIntegerField()  # No job starts before this.
    line_us = models.BigIntegerField()  # The turn that the next step to wait is given.

    objects = WriteAliasManager["RateLimit"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return self.id

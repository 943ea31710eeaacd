from django.db import models
from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from django_queuety.db.table import MomentField
from django_queuety.models.base import WriteAliasManager
from django_queuety.models.fields import ExactCharField, ExactTextField

# Importing it puts runs before these rows in a dump, which `store.loading` relies on.
from django_queuety.models.workflow import Workflow


class InboxEntry(models.Model):
    """Word for a run from someone who does not hold its lock. The tick that reads it deletes it."""

    workflow = models.ForeignKey(Workflow, models.DO_NOTHING, related_name="+", db_constraint=False)
    verb = ExactCharField(max_length=16)  # A `Verb`.
    job_id = models.BigIntegerField(null=True)  # The parent's branch that asks or is answered, with its lease's token.
    token = models.BigIntegerField(null=True)
    size = models.BigIntegerField()  # About the bytes that acting on it reads.
    sent_us = MomentField()
    body = ExactTextField(blank=True)

    objects = WriteAliasManager["InboxEntry"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.verb} for run {self.workflow_id}"


class Event(models.Model):
    """One call of `send_event`. It stays after it is read, so that its key is still known."""

    workflow = models.ForeignKey(Workflow, models.DO_NOTHING, related_name="events", db_constraint=False)
    name = ExactCharField(_("name"), max_length=255)
    idempotency_key = ExactCharField(_("idempotency key"), max_length=255, null=True, blank=True)
    sent_us = MomentField()
    read_by = models.BigIntegerField(null=True)  # The id of the step that took it.
    stored_payload = ExactTextField(blank=True)  # Once it is read, the step's job has it instead.

    objects = WriteAliasManager["Event"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        ordering = ("id",)
        constraints = [
            models.UniqueConstraint(
                fields=["workflow", "idempotency_key"],
                condition=Q(idempotency_key__isnull=False),
                name="queuety_event_key",
            )
        ]
        indexes = [
            models.Index(
                fields=["workflow", "name", "id"], condition=Q(read_by__isnull=True), name="queuety_event_unread"
            )
        ]

    def __str__(self) -> str:
        return self.name

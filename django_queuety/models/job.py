from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from django_queuety import codec, kinds
from django_queuety.db.table import MomentField
from django_queuety.models.base import M, Timed, WriteAliasManager
from django_queuety.models.fields import ExactCharField, ExactTextField
from django_queuety.models.tombstone import Tombstone
from django_queuety.vocabulary import JobStatus

if TYPE_CHECKING:
    from django.db.models.fields.related_descriptors import RelatedManager

    from django_queuety.models.workflow import Workflow


class _UnprunedManager(WriteAliasManager[M]):
    """Leaves out the rows of pruned runs that have yet to be swept away, so that no reader and no dump meets them."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().exclude(step_id__in=Tombstone.step_ids())


class Job(Timed):
    """One branch of a step. Recording a first-attempt success changes no indexed column."""

    id = models.BigIntegerField(primary_key=True)  # See `django_queuety.job_ids`.
    step = models.ForeignKey("Step", models.CASCADE, related_name="jobs", db_constraint=False, verbose_name=_("step"))
    index = models.IntegerField(_("index"))
    status = ExactCharField(_("status"), max_length=16, choices=JobStatus.choices)
    token = models.BigIntegerField(null=True)  # The lease of its latest claim.
    worker_id = models.BigIntegerField(null=True)
    due_us = MomentField(null=True)  # Set only while it waits to run again.
    failures = models.IntegerField(db_default=0)  # Failed attempts since it began or the run was retried.
    losses = models.IntegerField(db_default=0)  # Times that its process died under it.
    deferrals = models.IntegerField(db_default=0)  # RetryAfter.
    interruptions = models.IntegerField(db_default=0)  # Times that it lost its connection or a lock.
    abandonments = models.IntegerField(db_default=0)  # Times that its whole worker went silent.
    suspicion = models.IntegerField(null=True)  # How many of those workers never came back. Null is none.
    has_run = models.BooleanField(null=True)  # An attempt without success may have called its handler.
    cause = models.BigIntegerField(null=True)  # Set only while failed: a hash of the error's type and place.
    error_type = ExactTextField(_("error type"), db_default="")
    error_message = ExactTextField(_("error message"), db_default="")
    stored_item = ExactTextField()
    stored_output = ExactTextField(null=True)

    objects = _UnprunedManager["Job"]()

    if TYPE_CHECKING:  # For type checkers that have no Django plugin.
        attempts: "RelatedManager[Attempt]"

    class Meta:
        verbose_name = _("job")
        verbose_name_plural = _("jobs")
        base_manager_name = "objects"
        default_permissions = ("view",)
        ordering = ("id",)
        indexes = [
            models.Index(fields=["step", "due_us", "id"], condition=Q(due_us__isnull=False), name="queuety_job_due"),
            models.Index(fields=["id"], condition=Q(cause__isnull=False), name="queuety_job_failed"),
            models.Index(fields=["cause", "id"], condition=Q(cause__isnull=False), name="queuety_job_cause"),
        ]

    def __str__(self) -> str:
        return f"{self.step.name}[{self.index}]"

    @property
    def item(self) -> Any:
        return codec.decode(self.stored_item)

    @property
    def child(self) -> "Workflow | None":
        """The run that this branch is, in a step of child runs."""
        from django_queuety.models.workflow import Workflow  # It reads jobs, so it imports this module.

        return Workflow.objects.filter(parent_job_id=self.pk).first()

    @property
    def output(self) -> Any:
        from django_queuety.models import results  # It reads jobs, so it imports this module.

        if self.stored_output is None:
            return None
        if kinds.named(self.step.kind).output is kinds.Output.VALUE:
            return codec.decode(self.stored_output)
        return results.decode_state(codec.split_state(self.stored_output))


class Attempt(Timed):
    """One failed or lost attempt of a job. A success writes none."""

    # It is deleted through its step, so that deleting a step never has to load its jobs.
    step = models.ForeignKey("Step", models.CASCADE, related_name="+", db_constraint=False)
    job = models.ForeignKey(Job, models.DO_NOTHING, related_name="attempts", db_constraint=False)
    number = models.IntegerField(_("attempt"))  # `current_job.attempt` at the time.
    counted = models.BooleanField()  # False if it cost no attempt.
    worker_id = models.BigIntegerField(null=True)
    error_type = ExactTextField(_("error type"))
    error_message = ExactTextField(_("error message"))
    place = ExactTextField(_("place"), blank=True)
    traceback = ExactTextField(_("traceback"), blank=True)

    objects = _UnprunedManager["Attempt"]()

    class Meta:
        verbose_name = _("attempt")
        verbose_name_plural = _("attempts")
        base_manager_name = "objects"
        default_permissions = ()
        ordering = ("id",)

    def __str__(self) -> str:
        return f"{self.error_type} on attempt {self.number}"

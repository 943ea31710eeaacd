from typing import TYPE_CHECKING

from django.db import models
from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from django_queuety.models.base import Timed, WriteAliasManager
from django_queuety.vocabulary import JOB_STRIDE, VISITS, StepKind, StepStatus

if TYPE_CHECKING:
    from django.db.models.fields.related_descriptors import RelatedManager

    from django_queuety.models.job import Job


class VisitManager(WriteAliasManager["Step"]):
    def get_queryset(self) -> "models.QuerySet[Step]":
        return super().get_queryset().filter(kind__in=VISITS)


class Step(Timed):
    """A group of jobs that is scheduled and judged as one.

    `Step.objects` and `run.steps` hold one row for each visit of a declared step.
    `Step.every` adds the rows of reducers, `on_failure` handlers and signal deliveries.
    """

    # No foreign key is a database constraint: its check would lock the parent for every row written.
    workflow = models.ForeignKey(
        "Workflow", models.CASCADE, related_name="steps", db_constraint=False, db_index=False, verbose_name=_("run")
    )
    number = models.IntegerField()  # The order of creation within the run, from 0.
    visit = models.IntegerField()  # Which of the run's visits this is or follows, from 1.
    position = models.IntegerField()  # Where that visit's step stands in the definition, from 0.
    name = models.CharField(_("name"), max_length=255)
    kind = models.CharField(_("kind"), max_length=16, choices=StepKind.choices)
    status = models.CharField(_("status"), max_length=16, choices=StepStatus.choices)
    handler = models.TextField(_("handler"))  # The first one, for `parallel`.
    mode = models.CharField(_("mode"), max_length=16)
    quorum = models.IntegerField(_("quorum"), null=True)
    result_key = models.CharField(max_length=300, blank=True)
    # A retry may change the options, but not these.
    streams = models.BooleanField()
    batch_size = models.IntegerField(null=True)
    atomic = models.BooleanField()  # Some of its jobs may have recorded their own success.

    total = models.IntegerField(_("total"))
    succeeded = models.IntegerField(_("succeeded"))
    failed = models.IntegerField(_("failed"))
    running = models.IntegerField(_("running"))  # Claimed by a worker.
    winner_index = models.IntegerField(null=True)
    result_bytes = models.BigIntegerField()
    committed = models.IntegerField()  # Atomic branches of a race that have committed as winners.
    next_index = models.IntegerField()  # Branches from here on were never claimed.
    expanded = models.IntegerField()  # Branches from here on have no row.
    claims = models.IntegerField()  # The last lease's token.

    pool = models.CharField(max_length=16)
    queue = models.CharField(_("queue"), max_length=255)
    priority = models.IntegerField(_("priority"))
    ready = models.BooleanField()  # It has a job that may be claimed now.
    busy = models.BooleanField()  # `running > 0`, apart so that counting touches no index.
    served_us = models.BigIntegerField()  # Its place in the line: when it was last served or became ready.
    wake_us = models.BigIntegerField(null=True)  # When it must be looked at again.
    not_before_us = models.BigIntegerField(null=True)  # A dispatch delay, or its turn under a rate limit.
    retry_us = models.BigIntegerField(null=True)  # The earliest `Job.due_us`.
    deadline_us = models.BigIntegerField(null=True)
    unimportable_us = models.BigIntegerField(null=True)  # Since when no worker could import a handler.

    leases = models.TextField()  # Which worker holds which branches: see `django_queuety.leases`.
    causes = models.TextField()  # JSON: the number of failed jobs for each `Job.cause`.
    error = models.TextField(_("error"), blank=True)  # Why it failed, cannot start or cannot import its handler.
    argument = models.TextField(blank=True)  # JSON: what a signal or an `on_failure` handler is told.

    objects = VisitManager()
    every = WriteAliasManager["Step"]()

    if TYPE_CHECKING:  # For type checkers that have no Django plugin.
        id: int
        jobs: "RelatedManager[Job]"

    class Meta:
        verbose_name = _("step")
        verbose_name_plural = _("steps")
        base_manager_name = "every"
        default_permissions = ("view",)
        ordering = ("workflow_id", "number")
        constraints = [models.UniqueConstraint(fields=["workflow", "number"], name="queuety_step_number")]
        indexes = [
            models.Index(fields=["pool", "-priority", "served_us"], condition=Q(ready=True), name="queuety_step_ready"),
            models.Index(
                fields=["queue", "pool", "-priority", "served_us"], condition=Q(ready=True), name="queuety_step_queue"
            ),
            models.Index(fields=["wake_us"], condition=Q(wake_us__isnull=False), name="queuety_step_wake"),
            models.Index(fields=["queue"], condition=Q(busy=True), name="queuety_step_busy"),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def settled(self) -> bool:
        return self.status == StepStatus.SUCCEEDED

    @property
    def superseded(self) -> int:
        return self.total - self.succeeded - self.failed if self.settled else 0

    @property
    def waiting(self) -> int:
        """Branches that have yet to start or to start again, with a row or without."""
        if self.status in (StepStatus.SUCCEEDED, StepStatus.CANCELLED):
            return 0
        return self.total - self.succeeded - self.failed - self.running

    @property
    def job_ids(self) -> tuple[int, int]:
        """The first and last id that its jobs can have. `id__range` on them is the fastest way to its jobs."""
        return self.pk * JOB_STRIDE, (self.pk + 1) * JOB_STRIDE - 1

    @property
    def winner(self) -> "Job | None":
        if self.winner_index is None:
            return None
        return self.jobs.get(pk=self.pk * JOB_STRIDE + self.winner_index)

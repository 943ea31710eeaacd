from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.models import Q
from django.db.models.fields.related_descriptors import ReverseManyToOneDescriptor
from django.utils.translation import gettext_lazy as _

from django_queuety import job_ids, kinds
from django_queuety.db.table import MomentField
from django_queuety.models.base import Timed, WriteAliasManager
from django_queuety.models.fields import ExactCharField, ExactTextField
from django_queuety.vocabulary import HELD, PARKED, StepStatus

if TYPE_CHECKING:
    from django.db.models.fields.related_descriptors import RelatedManager

    from django_queuety.models.job import Job


class VisitManager(WriteAliasManager["Step"]):
    use_in_migrations = True  # Otherwise a project's data migration would find no `Step.objects`.

    def get_queryset(self) -> "models.QuerySet[Step]":
        return (
            super()
            .get_queryset()
            .filter(kind__in=[kind.name for kind in kinds.every() if kind.role is kinds.Role.VISIT])
        )


class _Visits(ReverseManyToOneDescriptor):  # type: ignore[type-arg]
    """`run.steps`. Django would build it on the default manager, which must hold every step for `dumpdata`."""

    def __get__(self, instance: Any, cls: Any = None) -> Any:
        steps = super().__get__(instance, cls)
        return steps if instance is None else steps(manager="objects")


class _RunKey(models.ForeignKey):
    related_accessor_class = _Visits

    def deconstruct(self) -> Any:
        name, _, arguments, options = super().deconstruct()
        return name, "django.db.models.ForeignKey", arguments, options


class Step(Timed):
    """A group of jobs that is scheduled and judged as one.

    `Step.objects` and `run.steps` hold one row for each visit of a declared step.
    `Step.every` adds the rows of reducers, undos, `on_failure` handlers and signal deliveries.
    """

    # No foreign key is a database constraint: its check would lock the parent for every row written.
    # The database itself deletes a run's steps, under the run's lock: see `store.cascade`.
    workflow = _RunKey(
        "Workflow", models.DO_NOTHING, related_name="steps", db_constraint=False, db_index=False, verbose_name=_("run")
    )
    number = models.IntegerField()  # The order of creation within the run, from 0.
    visit = models.IntegerField()  # Which of the run's visits this is or follows, from 1.
    position = models.IntegerField()  # Where that visit's step stands in the definition, from 0.
    name = ExactCharField(_("name"), max_length=255)
    kind = ExactCharField(_("kind"), max_length=16, choices=kinds.choices)
    status = ExactCharField(_("status"), max_length=16, choices=StepStatus.choices)
    handler = ExactTextField(_("handler"))  # See `Kind.handled_by`.
    mode = ExactCharField(_("mode"), max_length=16)
    quorum = models.IntegerField(_("quorum"), null=True)
    result_key = ExactCharField(max_length=300, blank=True)
    # A retry may change the options, but not these.
    streams = models.BooleanField()
    batch_size = models.IntegerField(null=True)
    atomic = models.BooleanField()  # Some of its jobs may have recorded their own success.

    total = models.IntegerField(_("total"))
    succeeded = models.IntegerField(_("succeeded"))
    failed = models.IntegerField(_("failed"))
    running = models.IntegerField(_("running"))  # Claimed by a worker, or parked.
    winner_index = models.IntegerField(null=True)
    result_bytes = models.BigIntegerField()
    committed = models.IntegerField()  # Atomic branches of a race that have committed as winners.
    next_index = models.IntegerField()  # Branches from here on were never claimed.
    expanded = models.IntegerField()  # Branches from here on have no row.
    claims = models.IntegerField()  # How many leases it has given out.

    pool = ExactCharField(max_length=16)
    queue = ExactCharField(_("queue"), max_length=255)
    priority = models.IntegerField(_("priority"))
    ready = models.BooleanField()  # It has a job that may be claimed now.
    busy = models.BooleanField()  # A worker holds some of its jobs. It is apart, so that counting touches no index.
    served_us = MomentField()  # Its place in the line: when it was last served or became ready.
    wake_us = MomentField(null=True)  # When it must be looked at again.
    not_before_us = MomentField(null=True)  # No job starts before this. `waits_for` says why.
    retry_us = MomentField(null=True)  # The earliest `Job.due_us`.
    deadline_us = MomentField(null=True)
    # Since when no worker could import a handler. A worker of format 1 asks for this column by the field's name.
    # So the column has another, which keeps such a worker from taking any row of a later format.
    unimportable_us = MomentField(null=True, db_column="unimportable_since_us")
    waits_for = ExactCharField(max_length=16, null=True)  # A `Wait`.
    gate = ExactTextField(null=True)  # The key of the gate in whose line it waits.
    state_bytes = models.BigIntegerField(null=True)  # The size of the state that its jobs get. Null counts as small.
    undo_mark = ExactCharField(max_length=16, null=True)  # An `UndoMark`.
    undo_index = models.IntegerField(null=True)  # Branches before this have been given undo jobs, where they need any.

    leases = ExactTextField()  # Which worker holds which branches: see `django_queuety.leases`.
    # Leases too: of branches that have been ended from outside, and whose handlers have yet to stop.
    stopping = ExactTextField(null=True)
    causes = ExactTextField()  # JSON: the number of failed jobs for each `Job.cause`.
    error = ExactTextField(_("error"), blank=True)  # Why it failed, cannot start or cannot import its handler.
    argument = ExactTextField(blank=True)  # JSON that belongs to its kind, such as what a signal is told.

    objects = VisitManager()
    every = WriteAliasManager["Step"]()

    if TYPE_CHECKING:  # For type checkers that have no Django plugin.
        id: int
        jobs: "RelatedManager[Job]"

    class Meta:
        verbose_name = _("step")
        verbose_name_plural = _("steps")
        base_manager_name = "every"
        default_manager_name = "every"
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
            models.Index(
                fields=["gate", "-priority", "served_us"], condition=Q(gate__isnull=False), name="queuety_step_gate"
            ),
            models.Index(
                fields=["workflow", "undo_mark", "number"],
                condition=Q(undo_mark__isnull=False),
                name="queuety_step_undo",
            ),
            models.Index(
                fields=["handler", "id"], condition=Q(kind="approval", status="running"), name="queuety_step_approval"
            ),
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
    def is_parked(self) -> bool:
        """Whether its branches wait for something other than a worker."""
        return self.pool == PARKED

    @property
    def may_start(self) -> bool:
        """Whether its status and its run's let its jobs start."""
        return self.status == StepStatus.RUNNING and self.waits_for not in HELD

    def job_id(self, index: int) -> int:
        return job_ids.first_of(self.id) + index

    @property
    def job_ids(self) -> tuple[int, int]:
        """The first and last id that its jobs can have. `id__range` on them is the fastest way to its jobs."""
        return job_ids.first_of(self.id), job_ids.last_of(self.id)

    @property
    def winner(self) -> "Job | None":
        if self.winner_index is None:
            return None
        return self.jobs.get(pk=self.job_id(self.winner_index))


class Approval(Step):
    """A step, under the name that gives approvals a list of their own in the admin."""

    class Meta:
        proxy = True
        verbose_name = _("approval")
        verbose_name_plural = _("approvals")
        default_permissions = ()

from collections import Counter
from typing import TYPE_CHECKING, Any, Self

from asgiref.sync import sync_to_async
from django.db import models, transaction
from django.db.models import Q
from django.utils.functional import cached_property
from django.utils.translation import gettext_lazy as _

from django_queuety import codec, db, plans
from django_queuety.definition.plan import Plan, StepPlan
from django_queuety.exceptions import InvalidTransition
from django_queuety.models import results, waiting
from django_queuety.models.fields import ExactCharField, ExactDateTimeField, ExactTextField
from django_queuety.models.step import Step
from django_queuety.vocabulary import LIVE, RunStatus, UndoStatus

if TYPE_CHECKING:
    from django.db.models.fields.related_descriptors import RelatedManager

_TREES_AT_ONCE = 400  # An old SQLite takes 999 parameters.


class RunQuerySet(models.QuerySet["Workflow"]):
    def delete(self) -> tuple[int, dict[str, int]]:
        """Delete these runs with their trees. A child whose root is not among them raises `InvalidTransition`."""
        models.QuerySet.delete(self.none())  # Django refuses some querysets, such as a sliced one.
        every_run = models.QuerySet["Workflow"](self.model, using=self.db)
        chosen = every_run.filter(pk__in=self.values("pk")).values("pk")
        other_roots = every_run.filter(pk=models.OuterRef("root_id")).exclude(pk__in=chosen)
        children = every_run.filter(models.Exists(other_roots), pk__in=chosen, root_id__isnull=False)
        for child_id, root_id in children.values_list("pk", "root_id")[:1]:
            raise InvalidTransition(
                f"Cannot delete run {child_id}: it is a child run. Delete run {root_id}, which deletes its children."
            )
        if not every_run.filter(root_id__in=chosen).exists():
            return super().delete()
        # The database would delete the descendants anyway, but without `on_delete` for the project's foreign keys.
        # The ids are read first, because the filter may stop matching once a child has gone.
        deleted: Counter[str] = Counter()
        with transaction.atomic(self.db):
            ids = sorted(chosen.values_list("pk", flat=True))
            for first in range(0, len(ids), _TREES_AT_ONCE):
                some = ids[first : first + _TREES_AT_ONCE]
                _, counts = every_run.filter(Q(pk__in=some) | Q(root_id__in=some)).only("pk").delete()
                deleted.update(counts)
        return deleted.total(), dict(deleted)

    delete.queryset_only = True  # type: ignore[attr-defined]


class RunManager(models.Manager["Workflow"]):
    def get_queryset(self) -> RunQuerySet:
        """Like `WriteAliasManager`, it never reads from a replica."""
        return RunQuerySet(self.model, using=self._db or db.alias())


class Workflow(models.Model):
    """One run of a workflow. Its row is the lock for everything that belongs to the run."""

    name = ExactCharField(_("name"), max_length=255)
    status = ExactCharField(_("status"), max_length=16, choices=RunStatus.choices)
    idempotency_key = ExactCharField(_("idempotency key"), max_length=255, null=True, blank=True)
    unique_key = ExactCharField(_("unique key"), max_length=255, null=True, blank=True)
    created_at = ExactDateTimeField(_("created"))
    finished_at = ExactDateTimeField(_("finished"), null=True, blank=True)
    error = ExactTextField(_("error"), blank=True)

    uid = ExactCharField(max_length=32)  # Keeps jobs' idempotency keys unique across databases.
    current_number = models.IntegerField()  # The `Step.number` of the step that the run is at.
    step_count = models.IntegerField()  # Step rows of every kind.
    visits = models.IntegerField()
    cleanup = ExactCharField(max_length=16, blank=True)  # A `Cleanup`.
    revision = models.BigIntegerField()  # Drawn at random whenever the definition or the state changes.

    # A child run has these. A foreign key of the database would lock the parent for every child.
    parent: "models.ForeignKey[Workflow | None, Workflow | None]" = models.ForeignKey(
        "self", models.DO_NOTHING, null=True, blank=True, related_name="children", db_constraint=False, db_index=False
    )
    root_id = models.BigIntegerField(null=True)  # The run at the top of its tree.
    parent_job_id = models.BigIntegerField(null=True)  # The branch that it is the current child of.
    is_bulk = models.BooleanField(null=True)  # It stands in `BULK_LINES`.
    hold = ExactCharField(max_length=16, null=True)  # A `Hold`.
    # The answer that it owes its parent: a `Question`, and the branch and the lease that asked.
    question = ExactCharField(max_length=16, null=True)
    asking_job_id = models.BigIntegerField(null=True)
    asking_token = models.BigIntegerField(null=True)

    undo_status = ExactCharField(_("undo"), max_length=16, choices=UndoStatus.choices, null=True, blank=True)
    # It is set once the run is being undone as a whole. Steps with a higher number have been undone.
    undo_number = models.IntegerField(null=True)

    # The large columns come last, so that SQLite reads the others without walking through them.
    definition = ExactTextField()
    stored_state = ExactTextField()

    objects = RunManager()

    if TYPE_CHECKING:  # For type checkers that have no Django plugin.
        id: int
        steps: "RelatedManager[Step]"
        children: "RelatedManager[Workflow]"

    class Meta:
        verbose_name = _("workflow run")
        verbose_name_plural = _("workflow runs")
        base_manager_name = "objects"
        default_permissions = ("view", "delete")
        permissions = [
            ("operate_workflow", "Can retry, cancel, pause, resume and wake workflow runs"),
            ("approve_workflow", "Can approve and reject workflow runs"),
            ("view_workflow_data", "Can view state, items, outputs and errors of workflow runs"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["name", "idempotency_key"],
                condition=Q(idempotency_key__isnull=False),
                name="queuety_run_idempotency_key",
            ),
            models.UniqueConstraint(
                fields=["name", "unique_key"],
                condition=Q(unique_key__isnull=False, status__in=LIVE),
                name="queuety_run_unique_key",
            ),
            models.UniqueConstraint(
                fields=["parent_job_id"], condition=Q(parent_job_id__isnull=False), name="queuety_run_parent_job"
            ),
        ]
        indexes = [
            models.Index(fields=["status", "id"], name="queuety_run_status"),
            models.Index(fields=["name", "id"], name="queuety_run_name"),
            models.Index(fields=["parent", "id"], condition=Q(parent__isnull=False), name="queuety_run_parent"),
            models.Index(fields=["root_id", "id"], condition=Q(root_id__isnull=False), name="queuety_run_root"),
            models.Index(
                fields=["undo_status", "name", "unique_key"],
                condition=Q(undo_status__isnull=False),
                name="queuety_run_undo",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.name} #{self.pk}"

    def delete(self, using: Any = None, keep_parents: bool = False) -> tuple[int, dict[str, int]]:
        """Delete this run with its tree. A child raises `InvalidTransition`."""
        runs = Workflow.objects.db_manager(using)
        if self.pk is None or (self.root_id is None and not runs.filter(root_id=self.pk).exists()):
            return super().delete(using, keep_parents)
        deleted = runs.filter(pk=self.pk).delete()
        self.pk = None
        return deleted

    @classmethod
    def why_missing(cls, run_id: int) -> Exception:
        """The error for a run that was not found with its current step."""
        if cls.objects.filter(pk=run_id).exists():
            return cls.DoesNotExist(f"Workflow run {run_id} has lost its step rows, and can only be deleted.")
        return cls.DoesNotExist(f"Workflow run {run_id} does not exist.")

    @property
    def is_live(self) -> bool:
        return self.status in LIVE

    @property
    def is_undone(self) -> bool:
        """Whether it is being undone as a whole, or has been. The losers of a race do not count."""
        return self.undo_number is not None

    @property
    def plan(self) -> Plan:
        return plans.read_plan(self.definition)

    def plan_of(self, step: "Step") -> StepPlan:
        return plans.step_plan(self.plan, step.kind, step.position)

    @property
    def current_step(self) -> "Step":
        """The step that the run is at or ended on. It may be a reducer."""
        return Step.every.get(workflow=self, number=self.current_number)

    @cached_property
    def state(self) -> dict[Any, Any]:
        """The state as plain data, with the aggregate so far of a fan-out that has not settled."""
        state = results.decode_state(codec.split_state(self.stored_state))
        if self.status != RunStatus.COMPLETED:
            state |= results.aggregate_so_far(self.pk, self.current_number)
        return state

    async def astate(self) -> dict[Any, Any]:
        """`state`, for async code: reading it may query the database."""
        return await sync_to_async(lambda: self.state)()

    def refresh_from_db(self, *args: Any, **kwargs: Any) -> None:
        self.__dict__.pop("state", None)
        super().refresh_from_db(*args, **kwargs)

    def wait(self, timeout: waiting.Timeout = None) -> Self:
        """Refresh and return this run once it has completed, failed or been cancelled."""
        return self._take(waiting.wait(self, timeout))

    async def wait_async(self, timeout: waiting.Timeout = None) -> Self:
        await self._take(await waiting.wait_async(self, timeout)).astate()
        return self

    def _take(self, row: dict[str, Any] | None) -> Self:
        # After a flush or a restore, another run may have this one's id.
        if row is None or row["uid"] != self.__dict__.get("uid", row["uid"]):
            raise self.DoesNotExist(f"Workflow run {self.pk} does not exist.")
        self.__dict__.pop("state", None)
        self.__dict__.update(row)
        return self

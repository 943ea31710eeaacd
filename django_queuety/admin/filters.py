"""List filters that offer their choices, and apply them, through indexes."""

from typing import Any

from django.contrib.admin import SimpleListFilter
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import F, Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from django_queuety import job_ids, kinds
from django_queuety.admin.listing import parse_id, parse_label
from django_queuety.models import Step, Workflow
from django_queuety.reports.branches import WAITS
from django_queuety.reports.failures import failure_groups
from django_queuety.reports.runs import workflow_names
from django_queuety.reports.steps import shown_steps
from django_queuety.vocabulary import PARKED, JobStatus, RunStatus, StepStatus, UndoStatus

Choices = list[tuple[Any, Any]]

EVERY_RUN = "any"  # As the value of `TreeFilter`.

_MOST_NAMES = 60
_MOST_CHOICES = 12
_MOST_STEPS = 500  # In a list of ids.


def chosen_step(request: HttpRequest) -> Step | None:
    return Step.every.filter(pk=parse_id(request.GET.get("step")) or 0).first()


class _Filter(SimpleListFilter):
    def has_output(self) -> bool:
        """Django drops a filter that has no choices, and would then list everything."""
        return super().has_output() or self.value() is not None

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        value = self.value()
        return queryset if value is None else queryset.filter(self.condition(value))

    def condition(self, value: str) -> Q:
        raise NotImplementedError


class _IdFilter(_Filter):
    column: str

    def condition(self, value: str) -> Q:
        if (pk := parse_id(value)) is None:
            raise IncorrectLookupParameters
        return Q(**{self.column: pk})


class NameFilter(_Filter):
    title = _("name")
    parameter_name = "name"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        return [(name, name) for name in dict.fromkeys(filter(None, [*workflow_names(_MOST_NAMES), self.value()]))]

    def condition(self, value: str) -> Q:
        return Q(name=value)


class TreeFilter(_Filter):
    """Without a value it leaves out child runs, unless the search names a run by its id."""

    title = _("place in a tree")
    parameter_name = "parent"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        parents = Workflow.objects.only("name").filter(pk=parse_id(self.value()) or 0) if self.value() else ()
        return [(EVERY_RUN, _("With child runs")), *((run.pk, _("Children of %s") % run) for run in parents)]

    def choices(self, changelist: Any) -> Any:
        default, *others = super().choices(changelist)
        return [{**default, "display": _("Roots only")}, *others]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(parent=None) if shows_roots_only(request) else super().queryset(request, queryset)

    def condition(self, value: str) -> Q:
        if value == EVERY_RUN:
            return Q()
        if (pk := parse_id(value)) is None:
            raise IncorrectLookupParameters
        return Q(parent=pk)


def shows_roots_only(request: HttpRequest) -> bool:
    _name, searched_id = parse_label(request.GET.get("q", "").strip())
    return TreeFilter.parameter_name not in request.GET and searched_id is None


class UndoFilter(_Filter):
    title = _("undo")
    parameter_name = "undo"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        return list(UndoStatus.choices)

    def condition(self, value: str) -> Q:
        return Q(undo_status=value)


class StepRunFilter(_IdFilter):
    title = _("run")
    parameter_name = "run"
    column = "workflow"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        """The chosen run, or else the latest."""
        runs = Workflow.objects.only("name").order_by("-id")
        if self.value() is not None:
            runs = runs.filter(pk=parse_id(self.value()) or 0)
        return [(run.pk, str(run)) for run in runs[:5]]


class JobRunFilter(StepRunFilter):
    column = "step__workflow"

    def condition(self, value: str) -> Q:
        """With its steps spelled out, the first page is read from the primary key instead of sorting every job."""
        joined = super().condition(value)
        ids = list(Step.every.filter(workflow=int(value)).values_list("pk", flat=True)[: _MOST_STEPS + 1])
        if not 0 < len(ids) <= _MOST_STEPS:
            return joined
        return Q(step__in=ids, id__gte=job_ids.first_of(min(ids)), id__lte=job_ids.last_of(max(ids)))


class JobStepFilter(_IdFilter):
    title = _("step")
    parameter_name = "step"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        """The latest steps of the chosen run, or of the chosen step's."""
        chosen = chosen_step(request)
        run_id = chosen.workflow_id if chosen else parse_id(request.GET.get("run"))
        rows = shown_steps().filter(workflow=run_id or 0).order_by("-number")
        steps = sorted({*rows[:_MOST_CHOICES], *filter(None, [chosen])}, key=lambda step: step.number)
        return [(step.pk, f"{step.visit}. {kinds.named(step.kind).title(step)}") for step in steps]

    def condition(self, value: str) -> Q:
        first, last = Step(pk=parse_id(value) or 0).job_ids
        return Q(id__gte=first, id__lte=last)


class JobStatusFilter(_Filter):
    title = _("status")
    parameter_name = "status"

    # Jobs have no index on their status. These say which steps can have any such job.
    _STEPS: dict[str, Q] = {
        JobStatus.RUNNING: Q(busy=True) | (Q(pool=PARKED, running__gt=0) & ~Q(kind__in=WAITS)),
        JobStatus.PENDING: Q(status__in=(StepStatus.RUNNING, StepStatus.FAILED))
        & (Q(expanded__gt=F("succeeded") + F("failed") + F("running")) | Q(kind__in=WAITS, running__gt=0)),
        JobStatus.SUPERSEDED: Q(status=StepStatus.SUCCEEDED, expanded__gt=F("succeeded") + F("failed")),
        JobStatus.CANCELLED: Q(status=StepStatus.CANCELLED),
    }
    # A wait that has begun is stored as running, and shown as waiting.
    _JOBS: dict[str, Q] = {
        JobStatus.RUNNING: Q(status=JobStatus.RUNNING) & ~Q(step__kind__in=WAITS),
        JobStatus.PENDING: Q(status=JobStatus.PENDING) | Q(status=JobStatus.RUNNING, step__kind__in=WAITS),
    }

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        return list(JobStatus.choices)

    def condition(self, value: str) -> Q:
        if value not in JobStatus.values:
            raise IncorrectLookupParameters
        if value == JobStatus.FAILED:
            return Q(cause__isnull=False)
        in_status = self._JOBS.get(value, Q(status=value))
        if value in self._STEPS:
            steps = _steps_in_scope(self.request).filter(self._STEPS[value]).order_by()
            ids = list(steps.values_list("pk", flat=True)[: _MOST_STEPS + 1])
            if len(ids) <= _MOST_STEPS:  # With more, such jobs are common enough to find without help.
                return in_status & Q(step__in=ids)
        return in_status


class CauseFilter(_IdFilter):
    title = _("error")
    parameter_name = "cause"
    column = "cause"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        """The causes in the chosen step or run, or else in the runs that failed last."""
        steps = _steps_in_scope(request).filter(failed__gt=0).order_by("-id")
        if not {"step", "run"} & request.GET.keys():
            failed = Workflow.objects.filter(status=RunStatus.FAILED).order_by("-id").values_list("pk", flat=True)
            steps = steps.filter(workflow__in=list(failed[:_MOST_CHOICES]))
        sees_data = model_admin.viewer(request).sees_data
        labels = {
            group.cause: f"{group.error_type} · {group.place}" if group.place and sees_data else group.error_type
            for group in failure_groups(steps[:_MOST_CHOICES], _MOST_CHOICES)
        }
        return list(labels.items())


class StepFailuresFilter(_Filter):
    title = _("error")
    parameter_name = "failures"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        return [("some", _("With failed jobs")), ("none", _("Without"))]

    def condition(self, value: str) -> Q:
        return Q(failed=0) if value == "none" else Q(failed__gt=0)


def _steps_in_scope(request: HttpRequest) -> QuerySet[Step]:
    chosen = {"pk": request.GET.get("step"), "workflow": request.GET.get("run")}
    return Step.every.filter(**{column: parse_id(value) or 0 for column, value in chosen.items() if value is not None})

"""The list of jobs, and a job's page."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.contrib import admin
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from django_queuety import kinds
from django_queuety.admin import marks
from django_queuety.admin.base import Context, RunPartAdmin
from django_queuety.admin.filters import CauseFilter, JobRunFilter, JobStatusFilter, JobStepFilter, chosen_step
from django_queuety.admin.listing import BoundedChangeList, parse_id
from django_queuety.admin.search import search_jobs
from django_queuety.admin.viewer import Viewer
from django_queuety.models import Attempt, Job, Step, Worker, Workflow
from django_queuety.reports import previews, wording
from django_queuety.reports.branches import Branch, branches, is_undo, is_wait, shown_status
from django_queuety.reports.previews import Preview
from django_queuety.reports.reasons import why_waiting
from django_queuety.reports.rows import light_runs
from django_queuety.reports.steps import branch_previews
from django_queuety.reports.workers import live_fleet, now_us
from django_queuety.vocabulary import JobStatus, StepStatus

_VALUE_SHOWN = 12_000
_ATTEMPTS_SHOWN = 8  # Each may have a long traceback.
_AFTER = "after"


class _Values(NamedTuple):
    item: Preview | None = None
    output: Preview | None = None
    is_forgotten: bool = False  # It succeeded, but a loop has since dropped its output.


class JobChangeList(BoundedChangeList):
    def get_filters_params(self, params: Any = None) -> Any:
        """Where a search resumes is no filter, and means nothing to the next search."""
        self.params.pop(_AFTER, None)
        self.filter_params.pop(_AFTER, None)
        return super().get_filters_params(params)

    def get_query_string(self, new_params: Any = None, remove: Any = None) -> str:
        if new_params and new_params.keys() == {"p"} and _AFTER in self.request.GET:
            new_params = {**new_params, _AFTER: self.request.GET[_AFTER]}
        return super().get_query_string(new_params, remove)


class JobAdmin(RunPartAdmin[Job]):
    list_display_links = None
    list_filter = (JobStatusFilter, CauseFilter, JobStepFilter, JobRunFilter)
    page_template = "django_queuety/job.html"
    search_fields = ("index",)
    search_help_text = _("A branch's index or, if you may see items, part of its item.")

    def more_lookups(self) -> Sequence[str]:
        return (_AFTER,)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[JobChangeList]:
        return JobChangeList

    def get_list_display(self, request: HttpRequest) -> Any:
        data = ("branch_item", "outcome") if self.viewer(request).sees_data else ("outcome",)
        return ("job", "job_status", *data, "duration")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        return Job.objects.defer("stored_item", "stored_output").order_by()

    def get_ordering(self, request: HttpRequest) -> Any:
        return ("id",) if {"step", "run"} & request.GET.keys() else ("-id",)

    def get_search_results(self, request: Any, queryset: QuerySet[Job], search_term: str) -> tuple[QuerySet[Job], bool]:
        if not (term := search_term.strip()):
            return queryset, False
        request.queuety_found = search_jobs(
            queryset,
            term,
            step=chosen_step(request),
            after=parse_id(request.GET.get(_AFTER)),
            newest_first=self.get_ordering(request) == ("-id",),
            by_item=self.viewer(request).sees_data,
        )
        return queryset.filter(pk__in=request.queuety_found.ids), False

    def list_notes(self, changelist: BoundedChangeList) -> list[str]:
        notes: list[str] = []
        request = changelist.request
        if (found := getattr(request, "queuety_found", None)) and found.resume_after is not None:
            further = marks.link(changelist.get_query_string({_AFTER: found.resume_after}), _("Search the next ones"))
            notes.append(format_html("{} {}", _("Not every job has been searched yet."), further))
        if (step := chosen_step(request)) and (unlisted := step.total - step.expanded):
            text = ngettext(
                "%s branch has not started, and is not listed.",
                "%s branches have not started, and are not listed.",
                unlisted,
            )
            notes.append(text % wording.number(unlisted))
        return notes

    def prepare_rows(self, viewer: Viewer, rows: list[Any]) -> None:
        steps = Step.every.select_related("workflow").order_by()
        steps = steps.only("name", "kind", "pool", "status", "waits_for", "workflow__name")
        steps_by_id, now = steps.in_bulk({job.step_id for job in rows}), now_us()
        rows[:] = [job for job in rows if job.step_id in steps_by_id]  # The others were deleted just now.
        for job in rows:
            job.step, job.viewer, job.now_us = steps_by_id[job.step_id], viewer, now
        values, known = _values(viewer, rows, previews.LINE), branches({job.pk: job.step for job in rows})
        for job in rows:
            job.values, job.branch = values.get(job.pk, _Values()), known[job.pk]

    @admin.display(description=_("job"))
    def job(self, job: Any) -> str:
        run = marks.link(job.viewer.page(Workflow, job.step.workflow_id), job.step.workflow)
        name = marks.link(job.viewer.page(Job, job.pk), _name(job, job.branch))
        child = job.branch.child and format_html(" \N{RIGHTWARDS ARROW} {}", _child_link(job.viewer, job.branch.child))
        return format_html("<b>{}</b><small>{}{}</small>", name, run, child or "")

    @admin.display(description=_("status"))
    def job_status(self, job: Job) -> str:
        return marks.badge(*shown_status(job.step, job.status))

    @admin.display(description=_("item"))
    def branch_item(self, job: Any) -> str:
        return marks.code(job.values.item.line) if job.values.item else ""

    @admin.display(description=_("output or error"))
    def outcome(self, job: Any) -> str:
        output = job.values.output
        if job.values.is_forgotten:
            return format_html('<span class="q-quiet">{}</span>', _("no longer kept"))
        if output and job.status == JobStatus.SUCCEEDED:
            return marks.code(output.line)
        late = output and format_html("<small>{} {}</small>", _("Late output:"), marks.code(output.line))
        message = Truncator(job.error_message[: 2 * previews.LINE]).chars(previews.LINE) if job.viewer.sees_data else ""
        error = format_html('<b class="q-error">{}</b> {}', job.error_type, message) if job.error_type else ""
        return format_html("{}{}", error, late or "")

    @admin.display(description=_("duration"))
    def duration(self, job: Any) -> str:
        return _duration(job, job.now_us)

    def page_context(self, viewer: Viewer, obj: Job) -> Context:
        job, step, now = obj, Step.every.filter(pk=obj.step_id).first(), now_us()
        if step is None:
            raise Workflow.DoesNotExist
        job.step, run = step, light_runs().get(pk=step.workflow_id)
        handler = run.plan_of(step).handler(job.index)
        item, output, is_forgotten = _values(viewer, [job], _VALUE_SHOWN).get(job.pk, _Values())
        branch = branches({job.pk: step})[job.pk]
        output_label = _("Output") if job.status == JobStatus.SUCCEEDED else _("Late output, kept for its undo")
        attempts = Paginator(job.attempts.order_by("-id"), _ATTEMPTS_SHOWN).get_page(viewer.request.GET.get("attempts"))
        worker = Worker.objects.filter(pk=job.worker_id or 0).first()
        due = job.due_us if job.due_us and job.due_us > now else None
        facts = [
            (_("Run"), marks.link(viewer.page(Workflow, run.pk), run)),
            (_("Step"), marks.link(viewer.page(Step, step.pk), step)),
            (
                _("Undoes"),
                branch.undone_id and marks.link(viewer.page(Job, branch.undone_id), f"{step}[{branch.index}]"),
            ),
            (
                _("Child run"),
                branch.child
                and format_html("{} {}", _child_link(viewer, branch.child), marks.run_badges(branch.child)),
            ),
            (_("Handler"), not step.is_parked and handler.path and marks.code(handler.path)),
            (_("Started"), job.started_us and wording.moment(job.started_us)),
            (_("Duration"), _duration(job, now)),
            (
                _("Attempts failed"),
                not step.is_parked and job.failures and f"{job.failures} / {handler.options.max_attempts}",
            ),
            (_("Next attempt"), not step.is_parked and due and wording.ahead(due, now)),
            (_("Put off by RetryAfter"), job.deferrals),
            (_("Worker"), worker),
        ]
        return {
            "title": _name(job, branch),
            "live": job.status in (JobStatus.RUNNING, JobStatus.PENDING) and step.status == StepStatus.RUNNING,
            "reason": why_waiting(run, step, live_fleet()) if is_wait(step) else None,
            "is_forgotten": is_forgotten,
            "is_parked": step.is_parked,
            "badge": self.job_status(job),
            "facts": facts,
            "error_type": job.error_type,
            "error": job.error_message if viewer.sees_data else "",
            "values": [(label, value) for label, value in ((_("Item"), item), (output_label, output)) if value],
            "attempts": [_attempt(viewer, attempt) for attempt in attempts],
            "attempt_page": attempts,
        }


def _name(job: Job, branch: Branch) -> str:
    kind = kinds.named(job.step.kind)
    if is_undo(job.step):
        return f"{kind.title(job.step)}[{branch.index}]"
    return kind.title(job.step) if kind.role is kinds.Role.SEQUEL or is_wait(job.step) else str(job)


def _child_link(viewer: Viewer, child: Workflow) -> str:
    return marks.link(viewer.page(Workflow, child.pk), child)


def _values(viewer: Viewer, jobs: list[Job], limit: int) -> dict[int, _Values]:
    """By id, previews of the item and the output, where there is one and the viewer may see it."""
    steps = {job.pk: job.step for job in jobs if viewer.sees_data}
    columns = (previews.head(column, limit) for column in ("stored_item", "stored_output"))
    values = {}
    for pk, status, item, output in Job.objects.filter(pk__in=steps).values_list("pk", "status", *columns):
        merges = kinds.named(steps[pk].kind).output is kinds.Output.UPDATE
        is_forgotten = merges and status == JobStatus.SUCCEEDED and output is None
        values[pk] = _Values(*branch_previews(steps[pk], item, output or None, limit), is_forgotten)
    return values


def _duration(job: Job, now: int) -> str:
    end = now if job.status == JobStatus.RUNNING else job.finished_us
    return wording.duration(end - job.started_us) if job.started_us and end else ""


def _attempt(viewer: Viewer, attempt: Attempt) -> Context:
    start, end = attempt.started_us, attempt.finished_us
    shown = {
        "id": str(attempt.pk),
        "number": attempt.number,
        "counted": attempt.counted,
        "error_type": attempt.error_type,
        "ended": end and wording.moment(end),
        "duration": start and end and wording.duration(end - start),
    }
    data = {"message": attempt.error_message, "place": attempt.place, "traceback": attempt.traceback}
    return shown | data if viewer.sees_data else shown

"""The list of runs, and a run's page."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext_lazy as _

from django_queuety import job_ids
from django_queuety.admin import cards, marks
from django_queuety.admin.approvals import decided_approval_url, decision_links
from django_queuety.admin.base import Context
from django_queuety.admin.buttons import OperationsAdmin
from django_queuety.admin.deleting import DeletingAdmin
from django_queuety.admin.filters import EVERY_RUN, NameFilter, TreeFilter, UndoFilter, shows_roots_only
from django_queuety.admin.listing import BoundedChangeList, parse_id, parse_label
from django_queuety.admin.operations import Situation
from django_queuety.admin.viewer import Viewer
from django_queuety.kinds import Role
from django_queuety.models import Job, Step, Workflow
from django_queuety.reports import wording
from django_queuety.reports.approvals import permission_warning
from django_queuety.reports.failures import cause_counts
from django_queuety.reports.pace import ended
from django_queuety.reports.previews import state_preview
from django_queuety.reports.reasons import why_waiting
from django_queuety.reports.route import Route, route
from django_queuety.reports.rows import current_steps, light_runs
from django_queuety.reports.runs import RunReport, run_report, workflow_names
from django_queuety.reports.steps import FAN_OUTS, is_race, latest_fan_outs
from django_queuety.reports.workers import live_fleet
from django_queuety.text import storable
from django_queuety.units import to_epoch_us
from django_queuety.vocabulary import Hold, JobStatus, RunStatus, StepStatus, UndoStatus, Wait

_MOST_NAMES = 500
_PROMPT_SHOWN = 2_000
_UNDO_TONES: dict[str, str] = {UndoStatus.RUNNING: "running", UndoStatus.DONE: "cancelled", UndoStatus.FAILED: "failed"}


class WorkflowAdmin(DeletingAdmin, OperationsAdmin):
    actions = ("retry_selected", "cancel_selected", "delete_selected")
    list_display = ("run", "run_status", "progress", "branches", "age")
    list_filter = ("status", TreeFilter, NameFilter, UndoFilter, "created_at")
    ordering = ("-id",)
    page_template = "django_queuety/run.html"
    search_fields = ("name",)
    search_help_text = _("An id or a label such as “name #4”, or part of a name, an idempotency key or a unique key.")
    sortable_by = ("run", "run_status", "age")

    def more_lookups(self) -> Sequence[str]:
        return ("status__exact", "created_at__gte", "created_at__lt")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Workflow]:
        return light_runs().order_by("-id")

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Workflow], search_term: str
    ) -> tuple[QuerySet[Workflow], bool]:
        if not (term := search_term.strip()):
            return queryset, False
        # There are few names and many runs, so the names are compared here rather than once for each run.
        names, named = workflow_names(_MOST_NAMES), Q(name__icontains=term)
        if len(names) < _MOST_NAMES:
            named = Q(name__in=[name for name in names if term.casefold() in name.casefold()])
        named |= Q(idempotency_key__icontains=term) | Q(unique_key__icontains=term)
        name, pk = parse_label(term)
        return queryset.filter(named | Q(pk=pk, name__icontains=name) if pk else named), False

    def prepare_rows(self, viewer: Viewer, rows: list[Any]) -> None:
        steps, fan_outs, fleet = current_steps(rows), latest_fan_outs(rows), live_fleet()
        rows[:] = [run for run in rows if run.pk in steps]  # The others were deleted just now.
        for run in rows:
            run.at, run.fan_out, run.viewer = steps[run.pk], fan_outs.get(run.pk), viewer
            run.reason = why_waiting(run, run.at, fleet) if run.status == RunStatus.RUNNING or run.hold else None

    def list_notes(self, changelist: BoundedChangeList) -> list[str]:
        if not shows_roots_only(changelist.request) or not Workflow.objects.filter(parent__isnull=False).exists():
            return []
        show = marks.link(changelist.get_query_string({TreeFilter.parameter_name: EVERY_RUN}), _("Show them too"))
        return [format_html("{} {}", _("Child runs are not listed."), show)]

    @admin.display(description=_("run"), ordering="name")
    def run(self, run: Workflow) -> str:
        if run.parent_id is None:
            return str(run)
        return format_html("{}<small>{}</small>", run, _("child of #%s") % run.parent_id)

    @admin.display(description=_("status"), ordering="status")
    def run_status(self, run: Workflow) -> str:
        return marks.run_badges(run)

    @admin.display(description=_("current step"))
    def progress(self, run: Any) -> str:
        counts, label = _progress(run, run.at)
        tone = "q-urgent" if run.reason and run.reason.needs_operator else "q-why"
        reason = format_html('<small class="{}">{}</small>', tone, run.reason) if run.reason else ""
        return format_html("{}{}{}", run.at.name, marks.gauge(counts, label), reason)

    @admin.display(description=_("last fan-out"))
    def branches(self, run: Any) -> str:
        if (step := run.fan_out) is None:
            return ""
        lines = marks.outcomes(run.viewer, step)
        if step.winner_index is not None:
            winner = run.viewer.page(Job, step.job_id(step.winner_index))
            lines.append(marks.link(winner, _("winner #%s") % step.winner_index))
            if not is_race(step):
                lines.append(str(_("(first success)")))
        return format_html_join("", "<small>{}</small>", zip(lines))

    @admin.display(description=_("age"), ordering="-id")
    def age(self, run: Workflow) -> str:
        age = marks.ago(to_epoch_us(run.created_at), _span(run.created_at, None))
        took = _("took %s") % _span(run.created_at, run.finished_at) if run.finished_at else ""
        return format_html("{}<small>{}</small>", age, took)

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Context | None = None
    ) -> HttpResponse:
        """An approver's "Recent actions" link to the run. One who may not view it is taken to the approval."""
        is_refused = request.method == "GET" and not self.has_view_permission(request)
        if is_refused and (url := decided_approval_url(self.viewer(request), parse_id(object_id) or 0)):
            return HttpResponseRedirect(url)
        return super().change_view(request, object_id, form_url, extra_context)

    def page_context(self, viewer: Viewer, obj: Workflow) -> Context:
        run, request = obj, viewer.request
        report, way = run_report(run, with_data=viewer.sees_data), route(run)
        steps = cards.step_cards(viewer, report.steps, report.now_us)
        for card, summary in zip(steps, report.steps, strict=True):
            card["jumped_from"] = summary.plan.kind.role is Role.VISIT and way.arrivals.get(summary.step.visit)
            if summary is report.current:
                card["reason"] = None  # It heads the page.
        causes = sum(len(cause_counts(summary.step)) for summary in report.steps)
        wait, undo = report.wait, report.undo
        approval = wait if wait and wait.what is Wait.APPROVAL and wait.is_open else None
        context = {
            "title": str(run),
            "live": report.is_moving
            or any(one.step.status == StepStatus.RUNNING or one.step.busy for one in report.steps),
            "badge": self.run_status(run),
            "facts": [*_relatives(viewer, run), *_facts(run)],
            "decisions": decision_links(viewer, approval, back="run") if approval else [],
            "prompt": storable(approval.prompt, _PROMPT_SHOWN) if approval else "",
            "permission_warning": permission_warning(approval.permission) if approval else "",
            "buttons": self.buttons(request, Situation(run, report.retry, report.wait)),
            "history_url": viewer.url(Workflow, "history", run.pk),
            "delete_url": viewer.url(Workflow, "delete", run.pk) if self.has_delete_permission(request, run) else "",
            "reason": report.reason,
            "setback": cards.setback_card(viewer, report.current.step),
            "last_decision": report.current.decision if run.status == RunStatus.CANCELLED else None,
            "has_failed": run.status == RunStatus.FAILED,
            "retry": report.retry,
            "root_url": run.root_id and viewer.page(Workflow, run.root_id),
            "undo": undo,
            "undo_tone": undo and _UNDO_TONES[undo.status],
            "failed_step": report.current.step.name,
            "error": run.error if viewer.sees_data else "",
            "route": way,
            "stops": _stops(report, way),
            "on_failure": run.plan.on_failure,
            "failures": cards.failure_cards(viewer, report.failures),
            "more_causes": causes - len(report.failures),
            "failed_jobs_url": viewer.jobs(run=run.pk, status="failed"),
            "steps": steps,
            "earlier_visits": report.earlier_visits and wording.number(report.earlier_visits),
            "steps_url": viewer.url(Step, "changelist", run=run.pk),
            "revision": str(run.revision),
        }
        # A poll names the state that it has, which is the one part that may be costly to read.
        if viewer.sees_data and request.headers.get("X-Queuety-Revision") != context["revision"]:
            state = state_preview(run.pk)
            urls = [entry.step_id and viewer.jobs(step=entry.step_id) for entry in state.entries]
            context |= {"state": state, "entries": list(zip(state.entries, urls, strict=True))}
        return context


def _span(start: datetime, end: datetime | None) -> str:
    return wording.duration(to_epoch_us(end or timezone.now()) - to_epoch_us(start))


def _progress(run: Workflow, step: Step) -> tuple[dict[str, int], str]:
    """Through the branches of the fan-out that it is at, or else through its steps."""
    if step.kind in FAN_OUTS and step.total and run.status != RunStatus.COMPLETED:
        values = {"done": wording.number(ended(step)), "total": wording.number(step.total)}
        return marks.branch_tones(step), _("%(done)s of %(total)s branches ended") % values
    total = max(len(run.plan.steps), step.position + 1)  # A definition that cannot be read has no steps.
    done = total if run.status == RunStatus.COMPLETED else step.position
    counts: dict[str, int] = {JobStatus.SUCCEEDED: done, JobStatus.FAILED: int(run.status == RunStatus.FAILED)}
    counts[JobStatus.PENDING] = total - sum(counts.values())
    return counts, _("step %(at)s of %(total)s") % {"at": min(total, done + 1), "total": total}


def _relatives(viewer: Viewer, run: Workflow) -> list[tuple[Any, Any]]:
    """A child's links up."""
    if run.parent_id is None or run.root_id is None:
        return []
    above = Workflow.objects.only("name").in_bulk([run.parent_id, run.root_id])
    links = {pk: marks.link(viewer.page(Workflow, pk), relative) for pk, relative in above.items()}
    branch: Any = _("Replaced by a new child")
    if run.parent_job_id is not None:
        branch = marks.link(viewer.page(Job, run.parent_job_id), f"#{job_ids.index_of(run.parent_job_id)}")
    return [
        (_("Parent"), links.get(run.parent_id)),
        (_("Branch"), branch),
        (_("Root"), run.root_id != run.parent_id and links.get(run.root_id)),
    ]


def _facts(run: Workflow) -> list[tuple[Any, Any]]:
    return [
        (_("Created"), wording.moment(to_epoch_us(run.created_at))),
        (_("Finished"), run.finished_at and wording.moment(to_epoch_us(run.finished_at))),
        (_("Duration"), _span(run.created_at, run.finished_at)),
        (_("Idempotency key"), run.idempotency_key and marks.code(run.idempotency_key)),
        (_("Unique key"), run.unique_key and marks.code(run.unique_key)),
    ]


def _stops(report: RunReport, way: Route) -> list[Context]:
    """Each step of the definition, with the status to draw it in."""
    cards_at = {one.step.position: one.step.pk for one in report.steps if one.plan.kind.role is Role.VISIT}
    run, stops = report.run, []
    for stop in way.stops:
        if stop.is_current:
            status, label = run.status, str(_("held")) if run.hold == Hold.PARENT else run.get_status_display()
        elif stop.visits:
            status, label = RunStatus.COMPLETED.value, str(RunStatus.COMPLETED.label)
        else:
            status, label = JobStatus.PENDING.value, str(_("not visited"))
        anchor = f"#step-{cards_at[stop.position]}" if stop.position in cards_at else ""
        stops.append({"plan": stop.plan, "visits": stop.visits, "status": status, "label": label, "anchor": anchor})
    return stops

"""The list of steps, and a step's page."""

from collections.abc import Sequence
from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext_lazy as _

from django_queuety import kinds
from django_queuety.admin import cards, marks
from django_queuety.admin.base import Context, RunPartAdmin
from django_queuety.admin.filters import StepFailuresFilter, StepRunFilter
from django_queuety.admin.listing import parse_label
from django_queuety.admin.viewer import Viewer
from django_queuety.models import Step, Workflow
from django_queuety.reports import wording
from django_queuety.reports.branches import shown_name
from django_queuety.reports.failures import cause_counts, failure_groups
from django_queuety.reports.pace import elapsed_us
from django_queuety.reports.rows import light_runs
from django_queuety.reports.steps import summarise
from django_queuety.reports.workers import live_fleet, now_us
from django_queuety.vocabulary import StepStatus


class StepAdmin(RunPartAdmin[Step]):
    list_display = ("step", "run", "step_status", "jobs", "outcomes", "duration")
    list_filter = ("status", StepFailuresFilter, "kind", StepRunFilter)
    page_template = "django_queuety/step.html"
    search_fields = ("name",)
    search_help_text = _("The start of a step's name, or a run's id or label.")

    def more_lookups(self) -> Sequence[str]:
        return ("status__exact", "kind__exact")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Step]:
        return Step.every.defer("argument").order_by()

    def get_ordering(self, request: HttpRequest) -> Any:
        return ("id",) if "run" in request.GET else ("-id",)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Step], search_term: str
    ) -> tuple[QuerySet[Step], bool]:
        if not (term := search_term.strip()):
            return queryset, False
        name, run_id = parse_label(term)
        if run_id and not name:
            return queryset.filter(workflow=run_id), False
        named = Q(name__startswith=term)
        return queryset.filter(named | Q(workflow=run_id, workflow__name__icontains=name) if run_id else named), False

    def prepare_rows(self, viewer: Viewer, rows: list[Any]) -> None:
        runs, now = Workflow.objects.only("name").in_bulk({step.workflow_id for step in rows}), now_us()
        for step in rows:
            step.run, step.viewer, step.now_us = runs.get(step.workflow_id), viewer, now

    @admin.display(description=_("step"))
    def step(self, step: Step) -> str:
        kind = " · ".join(filter(None, [step.get_kind_display(), kinds.named(step.kind).variant(step)]))
        return format_html("{}.&nbsp;{}<small>{}</small>", step.visit, step.name, kind)

    @admin.display(description=_("run"))
    def run(self, step: Any) -> str:
        return marks.link(step.viewer.page(Workflow, step.workflow_id), step.run or "")

    @admin.display(description=_("status"))
    def step_status(self, step: Step) -> str:
        return marks.step_badge(step)

    @admin.display(description=_("jobs"))
    def jobs(self, step: Any) -> str:
        total = marks.link(step.viewer.jobs(step=step.pk), _("%s in all") % wording.number(step.total))
        return marks.gauge(marks.branch_tones(step), total)

    @admin.display(description=_("outcomes"))
    def outcomes(self, step: Any) -> str:
        return format_html_join("", "<small>{}</small>", zip(marks.outcomes(step.viewer, step)))

    @admin.display(description=_("duration"))
    def duration(self, step: Any) -> str:
        return wording.duration(elapsed_us(step, step.now_us))

    def page_context(self, viewer: Viewer, obj: Step) -> Context:
        step, run, fleet = obj, light_runs().get(pk=obj.workflow_id), live_fleet()
        [card] = cards.step_cards(viewer, summarise(run, [step], fleet, with_data=viewer.sees_data), fleet.now_us)
        groups = failure_groups([step])
        facts = [
            (_("Run"), marks.link(viewer.page(Workflow, run.pk), run)),
            (_("Started"), step.started_us and wording.moment(step.started_us)),
            (_("Finished"), step.finished_us and wording.moment(step.finished_us)),
            (_("Result key"), step.result_key and marks.code(step.result_key)),
        ]
        return {
            "title": f"{step.visit}. {shown_name(step)}",
            "live": step.status == StepStatus.RUNNING or step.busy,
            "badge": card["badge"],
            "facts": facts,
            "step": card | {"url": ""},
            "setback": cards.setback_card(viewer, step),
            "error": step.error if viewer.sees_data else "",
            "failures": cards.failure_cards(viewer, groups),
            "more_causes": len(cause_counts(step)) - len(groups),
            "failed_jobs_url": viewer.jobs(step=step.pk, status="failed"),
        }

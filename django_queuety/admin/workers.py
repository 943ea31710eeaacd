"""The list of workers, and a worker's page."""

from typing import Any

from django.contrib import admin
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from django_queuety.admin import marks
from django_queuety.admin.base import Context, ReadOnlyAdmin
from django_queuety.admin.listing import BoundedChangeList
from django_queuety.admin.viewer import Viewer
from django_queuety.models import Job, Step, Worker, Workflow
from django_queuety.reports import wording
from django_queuety.reports.workers import describe_blocker, held_steps, now_us


class WorkerAdmin(ReadOnlyAdmin[Worker]):
    list_display = ("worker", "condition", "served_queues", "load", "capacity", "heartbeat", "uptime")
    ordering = ("host", "pid")
    page_template = "django_queuety/worker.html"

    def prepare_rows(self, viewer: Viewer, rows: list[Any]) -> None:
        now = now_us()
        for worker in rows:
            worker.now_us = now

    def list_notes(self, changelist: BoundedChangeList) -> list[str]:
        if changelist.result_count:
            return []
        return [format_html(str(_("No worker is running. Start one with {}.")), marks.code("manage.py queuety_worker"))]

    @admin.display(description=_("worker"))
    def worker(self, worker: Worker) -> str:
        return str(worker)

    @admin.display(description=_("status"))
    def condition(self, worker: Any) -> str:
        if worker.expires_us <= worker.now_us:
            return marks.badge("failed", _("silent"))
        if worker.trouble:
            return marks.badge("failed", _("cannot record"))
        if worker.blockers:
            return marks.badge("paused", _("blocked by a job"))
        return marks.badge("paused", _("stopping")) if worker.stopping else marks.badge("succeeded", _("live"))

    @admin.display(description=_("queues"))
    def served_queues(self, worker: Worker) -> str:
        return ", ".join(worker.queues) or str(_("all"))

    @admin.display(description=_("load"))
    def load(self, worker: Worker) -> str:
        """No share of its capacity: a heartbeat does not say which jobs take threads and which take async slots."""
        return ngettext("%s job in hand", "%s jobs in hand", worker.running) % wording.number(worker.running)

    @admin.display(description=_("capacity"))
    def capacity(self, worker: Worker) -> str:
        return _("%(processes)s \N{MULTIPLICATION SIGN} (%(threads)s threads + %(async_slots)s async)") % vars(worker)

    @admin.display(description=_("last heartbeat"))
    def heartbeat(self, worker: Any) -> str:
        return marks.ago(worker.heartbeat_us, _("%s ago") % wording.duration(worker.now_us - worker.heartbeat_us))

    @admin.display(description=_("uptime"))
    def uptime(self, worker: Worker) -> str:
        return marks.ago(worker.started_us, wording.duration(worker.heartbeat_us - worker.started_us))

    def page_context(self, viewer: Viewer, obj: Worker) -> Context:
        self.prepare_rows(viewer, [obj])
        columns = [getattr(self, name) for name in ("served_queues", "load", "capacity", "heartbeat", "uptime")]
        sees_runs = viewer.sees_runs
        held = held_steps(obj) if sees_runs else []
        return {
            "title": str(obj),
            "live": True,
            "badge": self.condition(obj),
            "facts": [(column.short_description, column(obj)) for column in columns],
            "trouble": obj.trouble if viewer.sees_data else "",
            "blockers": [
                marks.link(viewer.page(Job, blocker.job_id), describe_blocker(blocker))
                for blocker in (obj.blockers if sees_runs else [])
            ],
            "held": [
                (
                    marks.link(viewer.page(Workflow, step.workflow_id), step.workflow),
                    marks.link(viewer.page(Step, step.pk), step),
                    wording.number(count),
                )
                for step, count in held
            ],
        }

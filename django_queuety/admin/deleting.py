"""Deleting ended runs. Django's own pages would load every job in order to list it."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import CASCADE, BigIntegerField, Q, QuerySet
from django.db.models.functions import Coalesce
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext_lazy as _

from django_queuety import db
from django_queuety.admin import staleness
from django_queuety.admin.base import Context, ReadOnlyAdmin
from django_queuety.admin.bulk import Bulk, run_bulk
from django_queuety.models import Workflow
from django_queuety.reports.undos import has_undos_in_reserve
from django_queuety.store.prune import delete_runs
from django_queuety.vocabulary import DELETABLE, RunStatus, UndoStatus

_WARNING = _(
    "State, steps, jobs, results and errors are deleted for good, "
    "with any child runs and any rows that cascade from them."
)
_BULK_WARNING = _("Deleting a failed run abandons any undos that it has not run. To have them run, cancel it first.")


class DeletingAdmin(ReadOnlyAdmin[Workflow]):
    def has_delete_permission(self, request: HttpRequest, obj: Workflow | None = None) -> bool:
        return admin.ModelAdmin.has_delete_permission(self, request, obj) and not (obj and _why_it_stays(obj))

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Context | None = None) -> HttpResponse:
        if not self.has_delete_permission(request):
            raise PermissionDenied
        run, viewer = self.get_object(request, object_id), self.viewer(request)
        if run is None:
            return self.gone(request, object_id)
        if why := _why_it_stays(run):
            refusal = why
        elif not self.has_delete_permission(request, run):
            raise PermissionDenied
        elif request.method == "POST":
            refusal = self._delete(request, [run]).get(run.pk, "")
        else:
            title = _("Delete workflow run")
            context: Context = {"title": title, "subtitle": str(run), "details": [_WARNING], "is_final": True}
            context |= {"submit": title, "back_url": viewer.back_to(self, run.pk)}
            if run.undo_status == UndoStatus.FAILED:
                context["question"] = _(
                    "An undo of this run has failed. Once it is deleted, nothing will undo the rest."
                )
            elif has_undos_in_reserve(run):
                context["question"] = _(
                    "This run has undos that have not run, and deleting it abandons them. "
                    "To have them run, cancel it first."
                )
            context["hidden"] = [staleness.hidden_field([run])]
            return self.render(request, "django_queuety/confirm.html", run, context | (extra_context or {}))
        if refusal:
            self.message_user(request, refusal, messages.WARNING)
        else:
            self.message_user(request, _("Deleted %s.") % run, messages.SUCCESS)
        return HttpResponseRedirect(viewer.back_to(self, run.pk if refusal else None))

    @admin.action(description=_("Delete selected workflow runs"), permissions=["delete"])
    def delete_selected(self, request: HttpRequest, queryset: QuerySet[Workflow]) -> HttpResponse | None:
        title, done = str(_("Delete workflow runs")), str(_("Runs deleted: %s."))
        has_failed = queryset.filter(status=RunStatus.FAILED).exists()
        warning = f"{_WARNING} {_BULK_WARNING}" if has_failed else str(_WARNING)
        bulk = Bulk(title, warning, done, Q(status__in=DELETABLE), lambda runs: self._delete(request, runs))
        return run_bulk(self, request, queryset, bulk)

    def _delete(self, request: HttpRequest, runs: list[Workflow]) -> dict[int, str]:
        """By id, a sentence for each run that stays."""
        refused = {
            run.pk: refusal for run in runs if (refusal := staleness.refusal(request, run) or _why_it_stays(run))
        }
        runs = [run for run in runs if run.pk not in refused]
        guarded = self._guarded(request, runs)
        deleted = set(delete_runs(db.borrow(), {run.pk for run in runs} - guarded))
        gone: Any = [run for run in runs if run.pk in deleted]
        if gone:
            self.log_deletions(request, gone)
        forbidden = _("Run %s was not deleted: rows that you may not delete would go with it.")
        busy = _(
            "Run %s was not deleted: a job, a signal, an undo, a child run or its on_failure handler has yet to end, "
            "or a row protects it."
        )
        kept = (run for run in runs if run.pk not in deleted)
        return refused | {run.pk: (forbidden if run.pk in guarded else busy) % run for run in kept}

    def _guarded(self, request: HttpRequest, runs: list[Workflow]) -> set[int]:
        """The runs from whose trees a project's rows cascade, if this site does not let the user delete those."""
        guarded: set[int] = set()
        ids = [run.pk for run in runs]
        for relation in self.opts.related_objects:
            model: Any = relation.related_model
            if (
                relation.on_delete is CASCADE
                and model._meta.app_label != self.opts.app_label
                and self.admin_site.is_registered(model)
                and not self.admin_site.get_model_admin(model).has_delete_permission(request)
            ):
                trees = Workflow.objects.filter(Q(pk__in=ids) | Q(root_id__in=ids))
                rows = model._base_manager.filter(**{f"{relation.field.name}__in": trees}).order_by()
                root = Coalesce(
                    f"{relation.field.name}__root_id", f"{relation.field.name}__id", output_field=BigIntegerField()
                )
                guarded.update(rows.values_list(root, flat=True).distinct())
        return guarded


def _why_it_stays(run: Workflow) -> str:
    if run.root_id is not None:
        text = _("Run %(run)s is a child run. It is deleted only with run %(root)s, at the top of its tree.")
        return text % {"run": run, "root": run.root_id}
    if run.is_live:
        return _("Run %s is live, so it cannot be deleted. Cancel it first.") % run
    if run.undo_status == UndoStatus.RUNNING:
        return _("Run %s cannot be deleted until its undos have ended.") % run
    return ""

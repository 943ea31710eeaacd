"""Deleting ended runs. Django's own pages would load every job in order to list it."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import CASCADE, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext_lazy as _

from django_queuety import db
from django_queuety.admin import staleness
from django_queuety.admin.base import Context, ReadOnlyAdmin
from django_queuety.admin.bulk import Bulk, run_bulk
from django_queuety.models import Workflow
from django_queuety.store.prune import delete_runs
from django_queuety.vocabulary import DELETABLE

_WARNING = _("State, steps, jobs, results and errors are deleted for good, with any rows that cascade from them.")


class DeletingAdmin(ReadOnlyAdmin[Workflow]):
    def has_delete_permission(self, request: HttpRequest, obj: Workflow | None = None) -> bool:
        return admin.ModelAdmin.has_delete_permission(self, request, obj) and not (obj and obj.is_live)

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Context | None = None) -> HttpResponse:
        if not self.has_delete_permission(request):
            raise PermissionDenied
        run, viewer = self.get_object(request, object_id), self.viewer(request)
        if run is None:
            return self.gone(request, object_id)
        if run.is_live:
            refusal = _("Run %s is live, so it cannot be deleted. Cancel it first.") % run
        elif not self.has_delete_permission(request, run):
            raise PermissionDenied
        elif request.method == "POST":
            refusal = self._delete(request, [run]).get(run.pk, "")
        else:
            title = _("Delete workflow run")
            context: Context = {"title": title, "subtitle": str(run), "details": [_WARNING], "is_final": True}
            context |= {"submit": title, "back_url": viewer.back_to(self, run.pk)}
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
        bulk = Bulk(title, str(_WARNING), done, DELETABLE, lambda runs: self._delete(request, runs))
        return run_bulk(self, request, queryset, bulk)

    def _delete(self, request: HttpRequest, runs: list[Workflow]) -> dict[int, str]:
        """By id, a sentence for each run that stays."""
        stale = {run.pk: refusal for run in runs if (refusal := staleness.refusal(request, run))}
        runs = [run for run in runs if run.pk not in stale]
        guarded = self._guarded(request, runs)
        deleted = set(delete_runs(db.borrow(), {run.pk for run in runs} - guarded))
        gone: Any = [run for run in runs if run.pk in deleted]
        if gone:
            self.log_deletions(request, gone)
        forbidden = _("Run %s was not deleted: rows that you may not delete would go with it.")
        busy = _(
            "Run %s was not deleted: a job, a signal or its on_failure handler has yet to end, or a row protects it."
        )
        kept = (run for run in runs if run.pk not in deleted)
        return stale | {run.pk: (forbidden if run.pk in guarded else busy) % run for run in kept}

    def _guarded(self, request: HttpRequest, runs: list[Workflow]) -> set[int]:
        """The runs from which a project's rows cascade, if this site does not let the user delete those."""
        guarded: set[int] = set()
        for relation in self.opts.related_objects:
            model: Any = relation.related_model
            if (
                relation.on_delete is CASCADE
                and model._meta.app_label != self.opts.app_label
                and self.admin_site.is_registered(model)
                and not self.admin_site.get_model_admin(model).has_delete_permission(request)
            ):
                rows = model._base_manager.filter(**{f"{relation.field.name}__in": runs})
                guarded.update(rows.order_by().values_list(relation.field.name, flat=True).distinct())
        return guarded

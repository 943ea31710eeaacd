"""Who is looking, and on which admin site."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from django.contrib.admin import AdminSite, ModelAdmin
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.db.models import Model
from django.http import HttpRequest
from django.urls import NoReverseMatch, reverse

from django_queuety.models import Job, Workflow

APPROVE_PERMISSION = "django_queuety.approve_workflow"


@dataclass(frozen=True)
class Viewer:
    request: HttpRequest
    site: AdminSite

    @property
    def sees_data(self) -> bool:
        """Whether state, items, outputs, error messages and tracebacks may be shown or searched."""
        return self.request.user.has_perm("django_queuety.view_workflow_data")

    @property
    def sees_runs(self) -> bool:
        return self.request.user.has_perm("django_queuety.view_workflow")

    def may_decide(self, own_permission: str | None) -> bool:
        """An approval that names a permission of its own needs that one. The general one does not stand in for it."""
        return self.request.user.has_perm(own_permission or APPROVE_PERMISSION)

    def url(self, model: type[Model], view: str, *arguments: object, **query: object) -> str:
        """Empty if the project has taken that model off this site."""
        name = f"admin:{model._meta.app_label}_{model._meta.model_name}_{view}"
        try:
            location = reverse(name, args=arguments, current_app=self.site.name)
        except NoReverseMatch:
            return ""
        return f"{location}?{urlencode(query)}" if query else location

    def page(self, model: type[Model], pk: int) -> str:
        return self.url(model, "change", pk)

    def runs(self, **filters: object) -> str:
        return self.url(Workflow, "changelist", **filters)

    def jobs(self, **filters: object) -> str:
        return self.url(Job, "changelist", **filters)

    def back_to(self, admin: "ModelAdmin[Any]", pk: int | None = None) -> str:
        """An object's page or else its list, with the list's filters as the viewer left them."""
        if not admin.has_view_permission(self.request):
            return reverse("admin:index", current_app=self.site.name)
        location = self.url(admin.model, "changelist") if pk is None else self.page(admin.model, pk)
        kept: Any = {"preserved_filters": admin.get_preserved_filters(self.request), "opts": admin.opts}
        return add_preserved_filters(kept, location)

"""What the admins share: rows are read-only, and every page has a bounded cost."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Model
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from django_queuety.admin.listing import BoundedChangeList, CappedPaginator, parse_id
from django_queuety.admin.viewer import Viewer
from django_queuety.models import Workflow

M = TypeVar("M", bound=Model)
Context = dict[str, Any]

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin
else:
    from typing import Generic

    class _ModelAdmin(admin.ModelAdmin, Generic[M]):
        """Django's own class takes no type argument at run time."""


class ReadOnlyAdmin(_ModelAdmin[M]):
    actions: Any = None
    change_list_template = "django_queuety/list.html"
    list_per_page = list_max_show_all = 50
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    sortable_by: ClassVar[tuple[str, ...]] = ()

    page_template: str  # It is also what a live page polls, so it extends the template named `frame`.

    class Media:
        css = {"all": ["django_queuety/admin.css"]}

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: M | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: M | None = None) -> bool:
        return False

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """The filters' own parameters alone. Django allows any column, so `?stored_state__contains=` would leak."""
        return lookup in {*(getattr(spec, "parameter_name", None) for spec in self.list_filter), *self.more_lookups()}

    def more_lookups(self) -> Sequence[str]:
        return ()

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return BoundedChangeList

    def get_paginator(self, request: HttpRequest, queryset: Any, per_page: int, *args: Any, **kwargs: Any) -> Any:
        return CappedPaginator(queryset, per_page, request)

    def prepare_rows(self, viewer: Viewer, rows: list[M]) -> None:
        """Give one page's rows what its columns need, in a fixed number of queries."""

    def list_notes(self, changelist: BoundedChangeList) -> list[str]:
        """Sentences to show above the list."""
        return []

    def viewer(self, request: HttpRequest) -> Viewer:
        return Viewer(request, self.admin_site)

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> M | None:
        pk = parse_id(object_id)
        return None if pk is None else self.get_queryset(request).filter(pk=pk).first()

    def object_views(self) -> dict[str, Callable[..., HttpResponse]]:
        """By name, the views of one row that Django's admin does not have."""
        return {"live": self.live_view}

    def get_urls(self) -> list[URLPattern]:
        prefix = f"{self.opts.app_label}_{self.opts.model_name}"
        urls = [
            path(f"<int:object_id>/{name}/", self.admin_site.admin_view(view), name=f"{prefix}_{name}")
            for name, view in self.object_views().items()
        ]
        urls += super().get_urls()
        # Under ATOMIC_REQUESTS a bulk action would hold every run's lock to the end, and a poll SQLite's only one.
        for url in urls:
            for alias in settings.DATABASES:
                transaction.non_atomic_requests(alias)(url.callback)
        return urls

    def page_context(self, viewer: Viewer, obj: M) -> Context:
        """What `page_template` shows, with its `title`. Users' data must be left out unless the viewer may see it."""
        raise NotImplementedError

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Context | None = None
    ) -> HttpResponse:
        if request.method not in ("GET", "HEAD"):
            raise PermissionDenied
        frame = {"frame": "django_queuety/page.html", **(extra_context or {})}
        return self._page(request, object_id, frame) or self.gone(request, object_id)

    def live_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        if request.method not in ("GET", "HEAD"):
            return HttpResponseNotAllowed(["GET", "HEAD"])
        if response := self._page(request, str(object_id), {"frame": "django_queuety/parts/frame.html"}):
            return response
        raise Http404

    def _page(self, request: HttpRequest, object_id: str, extra: Context) -> HttpResponse | None:
        obj = self.get_object(request, object_id)
        if not self.has_view_permission(request, obj):
            raise PermissionDenied
        if obj is None:
            return None
        viewer = self.viewer(request)
        try:
            context = self.page_context(viewer, obj)
        except Workflow.DoesNotExist:
            return None
        return self.render(
            request, self.page_template, obj, context | {"live_url": viewer.url(self.model, "live", obj.pk)} | extra
        )

    def render(self, request: HttpRequest, template: str, original: object, context: Context) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = {"opts": self.opts, "original": original, "has_view_permission": self.has_view_permission(request)}
        shared["sees_data"] = self.viewer(request).sees_data
        return TemplateResponse(request, template, self.admin_site.each_context(request) | shared | context)

    def gone(self, request: HttpRequest, object_id: str) -> HttpResponse:
        text = _("There is no %(kind)s with the id “%(id)s”. It may have been deleted.")
        self.message_user(request, text % {"kind": self.opts.verbose_name, "id": object_id[:40]}, messages.WARNING)
        return HttpResponseRedirect(self.viewer(request).back_to(self))


class RunPartAdmin(ReadOnlyAdmin[M]):
    """For steps and jobs, which whoever may view runs may view too."""

    def has_view_permission(self, request: HttpRequest, obj: M | None = None) -> bool:
        return super().has_view_permission(request, obj) or request.user.has_perm("django_queuety.view_workflow")

"""The buttons of a run's page, and the actions of the list, that carry out `operations`."""

from typing import Any

from admin_extra_buttons.decorators import button
from admin_extra_buttons.mixins import ExtraButtonsMixin
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.translation import gettext_lazy as _

from django_queuety.admin.acting import act
from django_queuety.admin.base import ReadOnlyAdmin
from django_queuety.admin.bulk import Bulk, run_bulk
from django_queuety.admin.operations import CANCEL, PAUSE, RESUME, RETRY, WAKE, Operation, Situation, situation_of
from django_queuety.models import Workflow
from django_queuety.vocabulary import Hold

_PERMISSION = "django_queuety.operate_workflow"


def _button_for(operation: Operation) -> Any:
    return button(
        label=operation.label,
        permission=_PERMISSION,
        change_form=True,
        change_list=False,
        visible=lambda widget: operation.is_offered(widget.context["situation"]),
    )


class OperationsAdmin(ReadOnlyAdmin[Workflow], ExtraButtonsMixin):
    @_button_for(RETRY)  # type: ignore[untyped-decorator]
    def retry(self, request: HttpRequest, object_id: str) -> HttpResponse:
        return self._operate(request, object_id, RETRY)

    @_button_for(WAKE)  # type: ignore[untyped-decorator]
    def wake(self, request: HttpRequest, object_id: str) -> HttpResponse:
        return self._operate(request, object_id, WAKE)

    @_button_for(PAUSE)  # type: ignore[untyped-decorator]
    def pause(self, request: HttpRequest, object_id: str) -> HttpResponse:
        return self._operate(request, object_id, PAUSE)

    @_button_for(RESUME)  # type: ignore[untyped-decorator]
    def resume(self, request: HttpRequest, object_id: str) -> HttpResponse:
        return self._operate(request, object_id, RESUME)

    @_button_for(CANCEL)  # type: ignore[untyped-decorator]
    def cancel(self, request: HttpRequest, object_id: str) -> HttpResponse:
        return self._operate(request, object_id, CANCEL)

    @admin.action(description=_("Retry selected workflow runs"), permissions=["operate"])
    def retry_selected(self, request: HttpRequest, queryset: QuerySet[Workflow]) -> HttpResponse | None:
        return self._operate_on_all(request, queryset, RETRY, _("Retry workflows"), _("Runs retried: %s."))

    @admin.action(description=_("Cancel selected workflow runs"), permissions=["operate"])
    def cancel_selected(self, request: HttpRequest, queryset: QuerySet[Workflow]) -> HttpResponse | None:
        return self._operate_on_all(request, queryset, CANCEL, _("Cancel workflows"), _("Runs cancelled: %s."))

    def has_operate_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm(_PERMISSION)

    def check(self, **kwargs: Any) -> list[Any]:
        """Django's checks alone: the library's would query the database at the start of every command."""
        return admin.ModelAdmin.check(self, **kwargs)

    def get_extra_urls(self) -> list[URLPattern]:
        """The library's views ask for neither a staff login nor a CSRF token."""
        urls = super().get_extra_urls()
        for url in urls:
            url.callback = self.admin_site.admin_view(url.callback)
        return urls

    def buttons(self, request: HttpRequest, situation: Situation) -> list[Any]:
        if situation.run.hold == Hold.DELETION:
            return []
        context: Any = {"request": request, "original": situation.run, "situation": situation}
        widgets = (handler.get_button(context) for handler in self.get_changeform_buttons(context))
        return [widget for widget in widgets if widget.can_render()]

    def _operate(self, request: HttpRequest, object_id: str, operation: Operation) -> HttpResponse:
        run = self.get_object(request, object_id)
        if run is None:
            if request.method == "POST":  # A stale page.
                return self.gone(request, object_id)
            raise Http404
        back_url, situation = self.viewer(request).back_to(self, run.pk), situation_of(run)
        if request.method != "POST" and not operation.refusal(situation):
            context = {
                "title": operation.label,
                "subtitle": str(run),
                "question": operation.question(situation),
                "details": operation.details(situation),
                "hidden": operation.hidden_fields(run),
                "submit": operation.label,
                "is_final": operation.is_final,
                "back_url": back_url,
            }
            return self.render(request, "django_queuety/confirm.html", run, context)
        if refusal := self._attempt(request, situation, operation):
            self.message_user(request, refusal, messages.WARNING)
        else:
            self.message_user(request, operation.done % run, messages.SUCCESS)
        return HttpResponseRedirect(back_url)

    def _operate_on_all(
        self, request: HttpRequest, selection: QuerySet[Workflow], operation: Operation, title: Any, done: Any
    ) -> HttpResponse | None:
        def attempt_all(runs: list[Workflow]) -> dict[int, str]:
            return {
                run.pk: refusal for run in runs if (refusal := self._attempt(request, situation_of(run), operation))
            }

        warning = f"{operation.effect} {operation.effect_on_some}"
        return run_bulk(self, request, selection, Bulk(title, warning, done, operation.takes(), attempt_all))

    def _attempt(self, request: HttpRequest, situation: Situation, operation: Operation) -> str:
        """Returns why nothing was done, or nothing."""
        if refusal := operation.refusal(situation):
            return refusal
        return act(self, request, situation.run, operation.call, operation.history_line(situation))

"""Retry, cancel, pause and resume: the buttons of a run's page, and the actions of the list."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from admin_extra_buttons.decorators import button
from admin_extra_buttons.mixins import ExtraButtonsMixin
from django.contrib import admin, messages
from django.db import OperationalError, transaction
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.translation import gettext_lazy as _

from django_queuety import api, db
from django_queuety.admin import staleness
from django_queuety.admin.base import ReadOnlyAdmin
from django_queuety.admin.bulk import Bulk, run_bulk
from django_queuety.exceptions import DefinitionError, InvalidTransition
from django_queuety.models import Workflow
from django_queuety.reports.retries import RetryPreview, retry_preview
from django_queuety.reports.runs import light_runs
from django_queuety.reports.steps import current_steps
from django_queuety.vocabulary import CANCELLABLE, PAUSABLE, RESUMABLE, RETRYABLE

_PERMISSION = "django_queuety.operate_workflow"


@dataclass(frozen=True)
class Operation:
    call: Callable[[Workflow], Workflow]
    statuses: tuple[str, ...]
    label: Any
    effect: Any
    logged: Any
    done: Any  # With `%s` for the run.

    def as_button(self) -> Any:
        return button(
            label=self.label,
            permission=_PERMISSION,
            change_form=True,
            change_list=False,
            visible=lambda widget: widget.original.status in self.statuses,
        )


RETRY = Operation(
    api.retry_workflow,
    RETRYABLE,
    _("Retry workflow"),
    _("Only failed and missing jobs run, each with a fresh budget of attempts. Deploy any fix first."),
    _("Retried."),
    _("Retried %s."),
)
CANCEL = Operation(
    api.cancel_workflow,
    CANCELLABLE,
    _("Cancel workflow"),
    _("Running jobs are told to stop, and no more start. A cancelled run cannot be retried or resumed."),
    _("Cancelled."),
    _("Cancelled %s."),
)
PAUSE = Operation(
    api.pause_workflow,
    PAUSABLE,
    _("Pause workflow"),
    _("Running jobs finish and are recorded. No more start until the run is resumed. A deadline runs on meanwhile."),
    _("Paused."),
    _("Paused %s."),
)
RESUME = Operation(
    api.resume_workflow,
    RESUMABLE,
    _("Resume workflow"),
    _("Its waiting jobs start again."),
    _("Resumed."),
    _("Resumed %s."),
)


class OperationsAdmin(ReadOnlyAdmin[Workflow], ExtraButtonsMixin):
    @RETRY.as_button()  # type: ignore[untyped-decorator]
    def retry(self, request: HttpRequest, object_id: str) -> HttpResponse:
        return self._operate(request, object_id, RETRY)

    @PAUSE.as_button()  # type: ignore[untyped-decorator]
    def pause(self, request: HttpRequest, object_id: str) -> HttpResponse:
        return self._operate(request, object_id, PAUSE)

    @RESUME.as_button()  # type: ignore[untyped-decorator]
    def resume(self, request: HttpRequest, object_id: str) -> HttpResponse:
        return self._operate(request, object_id, RESUME)

    @CANCEL.as_button()  # type: ignore[untyped-decorator]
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

    def buttons(self, request: HttpRequest, run: Workflow) -> list[Any]:
        context: Any = {"request": request, "original": run}
        widgets = (handler.get_button(context) for handler in self.get_changeform_buttons(context))
        return [widget for widget in widgets if widget.can_render()]

    def _operate(self, request: HttpRequest, object_id: str, operation: Operation) -> HttpResponse:
        run = self.get_object(request, object_id)
        if run is None:
            if request.method == "POST":  # A stale page.
                return self.gone(request, object_id)
            raise Http404
        back_url = self.viewer(request).back_to(self, run.pk)
        retry = _retry_preview(run, operation)
        refusal = _refusal(run, operation, retry)
        if not refusal and request.method != "POST":
            context = {
                "title": operation.label,
                "subtitle": str(run),
                "question": _("This %s.") % retry.summary if retry else "",
                "details": [operation.effect],
                "hidden": [staleness.hidden_field([run])],
                "submit": operation.label,
                "is_final": operation is CANCEL,
                "back_url": back_url,
            }
            return self.render(request, "django_queuety/confirm.html", run, context)
        if refusal := refusal or self._apply(request, run, operation, retry):
            self.message_user(request, refusal, messages.WARNING)
        else:
            self.message_user(request, operation.done % run, messages.SUCCESS)
        return HttpResponseRedirect(back_url)

    def _operate_on_all(
        self, request: HttpRequest, selection: QuerySet[Workflow], operation: Operation, title: Any, done: Any
    ) -> HttpResponse | None:
        def attempt(run: Workflow) -> str:
            retry = _retry_preview(run, operation)
            return _refusal(run, operation, retry) or self._apply(request, run, operation, retry)

        def act(runs: list[Workflow]) -> dict[int, str]:
            return {run.pk: refusal for run in runs if (refusal := attempt(run))}

        return run_bulk(self, request, selection, Bulk(title, operation.effect, done, operation.statuses, act))

    def _apply(self, request: HttpRequest, run: Workflow, operation: Operation, retry: RetryPreview | None) -> str:
        """In a transaction of its own, with its line of history. Returns why not, or nothing."""
        try:
            with transaction.atomic(db.alias()):
                if stale := staleness.refusal(request, light_runs().select_for_update(no_key=True).get(pk=run.pk)):
                    return stale
                operation.call(run)
                self.log_change(request, run, _("Retried: %s.") % retry.summary if retry else str(operation.logged))
        except (InvalidTransition, Workflow.DoesNotExist):
            # The exception's own text may quote the run's error, which is users' data.
            why: object = _("someone else changed it just now.")
        except DefinitionError as error:
            why = str(error) if self.viewer(request).sees_data else _("a handler's config() is not valid.")
        except OperationalError as error:
            if not db.borrow().is_contention(error):
                raise
            why = _("the database is busy. Try again.")
        else:
            return ""
        return staleness.unchanged(run, why)


def _retry_preview(run: Workflow, operation: Operation) -> RetryPreview | None:
    step = current_steps([run]).get(run.pk) if operation is RETRY else None
    return retry_preview(run, step) if step else None


def _refusal(run: Workflow, operation: Operation, retry: RetryPreview | None) -> str:
    if run.status not in operation.statuses:
        return staleness.unchanged(run, _("it is %s.") % run.get_status_display())
    if retry and retry.obstacle:
        return _("Run %(run)s was not retried. %(why)s") % {"run": run, "why": retry.obstacle}
    return ""

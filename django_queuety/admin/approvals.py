"""The approvals that a user may decide, and deciding one. None of it needs any other permission.

An approval's address holds the id of its step, which is one visit. So an old page can never decide a later approval.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Max, QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from django_queuety import api
from django_queuety.admin import marks, staleness
from django_queuety.admin.acting import act
from django_queuety.admin.base import Context, ReadOnlyAdmin
from django_queuety.admin.listing import BoundedChangeList, parse_id
from django_queuety.admin.operations import cancel_consequences
from django_queuety.admin.viewer import Viewer
from django_queuety.models import Approval, Workflow
from django_queuety.reports import approvals, wording
from django_queuety.reports.rows import light_runs
from django_queuety.reports.waits import Awaited, awaited, has_begun
from django_queuety.reports.workers import now_us
from django_queuety.text import printable, storable
from django_queuety.vocabulary import RunStatus, StepStatus

_LONGEST_COMMENT = 2_000
_PROMPT_LISTED = 200


class _CommentField(forms.CharField):
    def to_python(self, value: Any) -> str:
        """A browser counts a line break as one character, and sends it as two."""
        return (super().to_python(value) or "").replace("\r\n", "\n")


class DecisionForm(forms.Form):
    comment = _CommentField(
        label=_("Comment (optional)"), required=False, max_length=_LONGEST_COMMENT, widget=forms.Textarea({"rows": 3})
    )


class ApprovalAdmin(ReadOnlyAdmin[Approval]):
    list_display = ("approval", "prompt", "age")
    ordering = ("id",)
    page_template = "django_queuety/approval.html"

    def has_module_permission(self, request: HttpRequest) -> bool:
        """Django asks this on every page of the admin, to draw its menu."""
        return request.user.is_staff and (self.viewer(request).may_decide(None) or bool(self._permissions(request)))

    def has_view_permission(self, request: HttpRequest, obj: Approval | None = None) -> bool:
        """The list holds only what the user may decide, so it is open to all staff."""
        if obj is None:
            return True
        return self.viewer(request).may_decide(obj.workflow.plan_of(obj).settings.get("permission"))

    def _permissions(self, request: Any) -> list[str]:
        """Those that undecided approvals ask for, and that the user holds."""
        if not hasattr(request, "queuety_permissions"):
            viewer = self.viewer(request)
            request.queuety_permissions = [one for one in approvals.permissions_asked_for() if viewer.may_decide(one)]
        return list(request.queuety_permissions)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Approval]:
        return approvals.undecided().filter(approvals.is_open(now_us()), handler__in=self._permissions(request))

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Approval | None:
        """Also one that has been decided, so that a link to it can say so."""
        steps = approvals.every().select_related("workflow").defer("workflow__stored_state")
        return steps.filter(pk=parse_id(object_id) or 0).first()

    def object_views(self) -> dict[str, Callable[..., HttpResponse]]:
        return super().object_views() | {"approve": self.approve_view, "reject": self.reject_view}

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Context | None = None) -> HttpResponse:
        raise Http404  # A decision is written to the history of its run.

    def prepare_rows(self, viewer: Viewer, rows: list[Any]) -> None:
        runs, now = light_runs().in_bulk({step.workflow_id for step in rows}), now_us()
        rows[:] = [step for step in rows if step.workflow_id in runs]  # The others were deleted just now.
        for step in rows:
            step.workflow, step.now_us = runs[step.workflow_id], now
            step.wait = _open_wait(step, now)
        # The row of a wait that no worker has seen yet does not say that its time has run out.
        rows[:] = [step for step in rows if step.wait]

    def list_notes(self, changelist: BoundedChangeList) -> list[str]:
        return [] if changelist.result_list else [str(_("Nothing waits for your decision."))]

    @admin.display(description=_("approval"))
    def approval(self, step: Approval) -> str:
        return format_html("{}<small>{}</small>", step.name, step.workflow)

    @admin.display(description=_("prompt"))
    def prompt(self, step: Any) -> str:
        return Truncator(_prompt(step.wait)).chars(_PROMPT_LISTED)

    @admin.display(description=_("age"))
    def age(self, step: Any) -> str:
        age, until = marks.ago(step.started_us, wording.duration(step.now_us - step.started_us)), step.wait.until_us
        left = "" if until is None else marks.ago(until, _("%s left") % wording.duration(until - step.now_us))
        return format_html("{}<small>{}</small>", age, left)

    def page_context(self, viewer: Viewer, obj: Approval) -> Context:
        step, run, now = obj, obj.workflow, now_us()
        wait = _open_wait(step, now)
        facts = [
            (_("Run"), marks.link(viewer.page(Workflow, run.pk) if viewer.sees_runs else "", run)),
            (_("Asked"), step.started_us and wording.moment(step.started_us)),
        ]
        if wait is None:
            closed = _("This approval is not open: %s") % _why_closed(step, now)
            return {
                "title": step.name,
                "badge": marks.badge("cancelled", _("closed")),
                "facts": facts,
                "closed": closed,
            }
        return _asked(run, wait) | {
            "title": step.name,
            "badge": marks.badge("paused", _("open")),
            "facts": facts,
            "timeout": wait.describe_timeout(now),
            "decisions": decision_links(viewer, wait),
        }

    def approve_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        return self._decide(request, object_id, approved=True)

    def reject_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        return self._decide(request, object_id, approved=False)

    def _decide(self, request: HttpRequest, object_id: int, *, approved: bool) -> HttpResponse:
        step, viewer, now = self.get_object(request, str(object_id)), self.viewer(request), now_us()
        if step is None:
            return self.gone(request, str(object_id))
        if not self.has_view_permission(request, step):
            raise PermissionDenied
        run, wait = step.workflow, _open_wait(step, now)
        from_run = request.GET.get("back") == "run" and viewer.sees_runs
        run_url = viewer.page(Workflow, run.pk) if from_run else ""
        form = DecisionForm(request.POST if request.method == "POST" else None)
        if wait and not form.is_valid():
            context = _confirmation(run, wait, approved) | {"form": form}
            context["back_url"] = run_url or viewer.page(Approval, step.pk)
            return self.render(request, "django_queuety/decide.html", step, context)

        if wait is None:
            refusal = staleness.unchanged(run, _why_closed(step, now))
        else:
            decide: Any = api.approve_workflow if approved else api.reject_workflow
            call = partial(decide, by=request.user, comment=form.cleaned_data["comment"], visit=step.visit)
            # The comment is part of the state, and reading the history needs no right to that.
            refusal = act(self, request, run, call, (_("Approved “%s”.") if approved else _("Rejected “%s”.")) % step)
        if refusal:
            self.message_user(request, refusal, messages.WARNING)
        else:
            done = _("Approved “%(step)s” of %(run)s.") if approved else _("Rejected “%(step)s” of %(run)s.")
            self.message_user(request, done % {"step": step, "run": run}, messages.SUCCESS)
        return HttpResponseRedirect(run_url or viewer.back_to(self))


def decision_links(viewer: Viewer, wait: Awaited, **query: str) -> list[Context]:
    """The buttons of an open approval, if the viewer may decide it."""
    labels = {"approve": _("Approve"), "reject": _("Reject")} if viewer.may_decide(wait.permission) else {}
    urls = {view: viewer.url(Approval, view, wait.step.pk, **query) for view in labels}
    return [{"id": f"btn-{view}", "url": url, "label": labels[view]} for view, url in urls.items() if url]


def decided_approval_url(viewer: Viewer, run_id: int) -> str:
    """The page of the run's latest ended approval that the viewer could decide, or nothing."""
    ended = approvals.every().filter(workflow_id=run_id, status=StepStatus.SUCCEEDED)
    latest = ended.values_list("handler").annotate(latest=Max("pk"))
    allowed = [pk for permission, pk in latest if viewer.may_decide(permission)]
    return viewer.page(Approval, max(allowed)) if allowed else ""


def _open_wait(step: Approval, now: int) -> Awaited | None:
    wait = awaited(step, step.workflow.plan_of(step), now)
    return wait if wait and wait.is_open else None


def _why_closed(step: Approval, now: int) -> Any:
    if step.status == StepStatus.CANCELLED:
        return _("its run was cancelled.")
    if step.status == StepStatus.RUNNING and not has_begun(step, now):
        return _("its run has yet to reach it.")
    if step.status == StepStatus.SUCCEEDED and (step.deadline_us is None or (step.finished_us or 0) < step.deadline_us):
        return _("it has already been decided.")
    return _("it has timed out.")


def _prompt(wait: Awaited) -> str:
    return storable(wait.prompt, len(wait.prompt))


def _asked(run: Workflow, wait: Awaited) -> Context:
    """All that an approver sees of the run's data."""
    values = []
    for key, preview in approvals.shown_values(run.pk, wait.show):
        is_text = preview is not None and isinstance(preview.value, str)
        text = printable(preview.value, multiline=True) if preview and is_text else ""
        values.append({"key": key, "preview": preview, "text": text})
    return {"prompt": _prompt(wait), "values": values}


def _confirmation(run: Workflow, wait: Awaited, approved: bool) -> Context:
    target = wait.plan.settings["on_reject"]
    cancels = not approved and target is None
    if cancels:
        details = [_("A rejection cancels the run, for good."), *cancel_consequences(run)]
    else:
        details = [_("The run goes on.") if approved else _("The run goes to the step “%s”.") % target]
        if run.status == RunStatus.PAUSED:
            details.append(_("It is paused, and stays so."))
    return _asked(run, wait) | {
        "title": (_("Approve “%s”") if approved else _("Reject “%s”")) % wait.step.name,
        "subtitle": str(run),
        "details": [" ".join(map(str, [*details, _("The first decision stands.")]))],
        "submit": _("Approve") if approved else _("Reject"),
        "is_final": not approved,
    }

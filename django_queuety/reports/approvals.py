"""Open approvals, and what their approvers are shown."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.apps import apps
from django.db import connections
from django.db.models import F, Q, QuerySet, TextField, Value
from django.db.models.functions import Concat, NullIf, StrIndex, Substr
from django.utils.translation import gettext as _

from django_queuety import codec
from django_queuety.codec import aggregates
from django_queuety.codec.showing import LONGEST_ESCAPE
from django_queuety.kinds.approval import APPROVAL
from django_queuety.models import Approval, Job, Step, Workflow
from django_queuety.reports import previews
from django_queuety.reports.previews import Preview
from django_queuety.vocabulary import JobStatus, StepStatus, Wait

_VALUE_SHOWN = 12_000
_BRANCHES_SHOWN = 50
_BRANCH_SHOWN = 600


class Shown(NamedTuple):
    key: str
    preview: Preview | None  # None if the state has no such key.


def every() -> QuerySet[Approval]:
    return Approval.every.filter(kind=APPROVAL.name).defer("argument").order_by()


def undecided() -> QuerySet[Approval]:
    """These are the conditions of an index, which holds each one's own permission as its `handler`."""
    return every().filter(status=StepStatus.RUNNING.value)


def permissions_asked_for() -> list[str]:
    """Those of the undecided approvals. An empty one stands for all that have none of their own."""
    return list(undecided().values_list("handler", flat=True).distinct())


def permission_warning(permission: str | None) -> str:
    """A sentence if Django's table of permissions lacks an approval's own, which is then probably misspelt."""
    if permission is None or not apps.is_installed("django.contrib.auth"):
        return ""
    from django.contrib.auth.models import Permission  # It cannot be imported unless its app is installed.

    app_label, _dot, codename = permission.partition(".")
    named = Permission.objects.filter(content_type__app_label=app_label, codename=codename)
    # A project with tenants may have that table only in their schemas.
    if Permission._meta.db_table not in connections[named.db].introspection.table_names() or named.exists():
        return ""
    return _("No permission “%s” exists, so it cannot be given to a user or a group. Check its spelling.") % permission


def is_open(now_us: int) -> Q:
    """`Awaited.is_open`, for the database."""
    is_behind_key = Q(waits_for=Wait.KEY.value) & ~Q(served_us=F("started_us"))
    is_held = is_behind_key | Q(waits_for=Wait.CLEANUP.value) | Q(started_us__gt=now_us)
    has_begun = Q(running__gt=0) | ~is_held
    return has_begun & (Q(deadline_us=None) | Q(deadline_us__gt=now_us))


def shown_values(run_id: int, keys: Sequence[str]) -> list[Shown]:
    """The database finds each key's line, so a huge state is never sent."""
    lines = Concat(Value("\n"), "stored_state", output_field=TextField())
    columns = []
    for key in keys:
        start = f"\n{codec.encode(key)}\t"
        position = NullIf(StrIndex(lines, Value(start)), 0) + len(start)
        columns.append(Substr(lines, position, _VALUE_SHOWN * LONGEST_ESCAPE + 1))
    texts = Workflow.objects.filter(pk=run_id).values_list(*columns).first() if keys else None
    return [Shown(key, _preview(text) if text else None) for key, text in zip(keys, texts or (), strict=False)]


def _preview(text: str) -> Preview:
    value = text.partition("\n")[0]
    if aggregates.is_reference(value):
        return _aggregate_preview(json.loads(value)["v"])
    return previews.preview(value, _VALUE_SHOWN)


def _aggregate_preview(step_id: int) -> Preview:
    """A large aggregate has its results in job rows, which an approver may have no right to open."""
    step = Step.every.defer("argument").get(pk=step_id)
    jobs = Job.objects.filter(id__range=step.job_ids, status=JobStatus.SUCCEEDED)
    heads = (previews.head(column, _BRANCH_SHOWN) for column in ("stored_item", "stored_output"))
    results: list[dict[str, Any]] = []
    cut = step.succeeded > _BRANCHES_SHOWN
    for index, *texts in jobs.values_list("index", *heads)[:_BRANCHES_SHOWN]:
        item, output = (previews.preview(text, _BRANCH_SHOWN) for text in texts)
        results.append({"index": index, "item": item.value, "output": output.value})
        cut = cut or item.cut or output.cut
    summary = {"total": step.total, "succeeded": step.succeeded, "failed": step.failed, "results": results}
    return Preview(summary, cut=cut or step.failed > 0)

"""Acting on a selection of runs: a confirmation first, and afterwards what was skipped and why."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_queuety.admin.base import ReadOnlyAdmin
from django_queuety.models import Workflow
from django_queuety.reports.wording import number
from django_queuety.vocabulary import RunStatus

MOST_RUNS = 1000  # In one request, so that it ends before a proxy gives up on it.
_MOST_NAMED = 10


@dataclass(frozen=True)
class Bulk:
    title: str
    warning: str
    done: str  # With `%s` for the number of runs.
    statuses: Collection[str]
    act: Callable[[list[Workflow]], list[str]]  # Gives a sentence for each run that it skipped.


def run_bulk(
    admin: ReadOnlyAdmin[Workflow], request: HttpRequest, selection: QuerySet[Workflow], bulk: Bulk
) -> HttpResponse | None:
    counts = dict(selection.order_by().values_list("status").annotate(Count("pk")))
    runs = list(selection.filter(status__in=bulk.statuses).order_by("pk")[:MOST_RUNS])
    skipped = [
        ngettext(
            "%(count)s run is skipped: it is %(status)s.", "%(count)s runs are skipped: they are %(status)s.", count
        )
        % {"count": number(count), "status": RunStatus(status).label}
        for status, count in sorted(counts.items())
        if status not in bulk.statuses
    ]
    if (left := sum(counts.get(status, 0) for status in bulk.statuses) - len(runs)) > 0:
        text = _("One request takes the oldest %(most)s runs. Repeat the action for the other %(left)s.")
        skipped.append(text % {"most": number(MOST_RUNS), "left": number(left)})

    if runs and "post" not in request.POST:
        kept = (ACTION_CHECKBOX_NAME, "action", "select_across")
        context = {
            "title": bulk.title,
            "question": ngettext("This applies to %s run.", "This applies to %s runs.", len(runs)) % number(len(runs)),
            "runs": [(admin.viewer(request).page(Workflow, run.pk), str(run)) for run in runs[:_MOST_NAMED]],
            "more_runs": len(runs) > _MOST_NAMED,
            "details": [bulk.warning, *skipped],
            "hidden": [(name, value) for name in kept for value in request.POST.getlist(name)],
            "submit": bulk.title,
            "back_url": request.get_full_path(),
        }
        return admin.render(request, "django_queuety/confirm.html", bulk.title, context)

    refusals = bulk.act(runs)
    if len(runs) > len(refusals):
        admin.message_user(request, bulk.done % number(len(runs) - len(refusals)), messages.SUCCESS)
    if len(refusals) > _MOST_NAMED:
        refusals[_MOST_NAMED:] = [_("Further runs skipped: %s.") % number(len(refusals) - _MOST_NAMED)]
    for sentence in skipped + refusals:
        admin.message_user(request, sentence, messages.WARNING)
    return None

"""Acting on a selection of runs: a confirmation first, and afterwards what was skipped and why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_queuety.admin import staleness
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
    takes: Q  # The other runs are skipped for their status.
    act: Callable[[list[Workflow]], dict[int, str]]  # Gives, by id, a sentence for each run that it skipped.


def run_bulk(
    admin: ReadOnlyAdmin[Workflow], request: HttpRequest, selection: QuerySet[Workflow], bulk: Bulk
) -> HttpResponse | None:
    taken, others = selection.filter(bulk.takes), selection.exclude(bulk.takes)
    runs = list(taken.order_by("pk")[:MOST_RUNS])
    counts = others.order_by("status").values_list("status").annotate(Count("pk"))
    skipped = [_in_status(others, status, count) for status, count in counts]
    if runs and (left := taken.count() - len(runs)) > 0:
        text = _(
            "One request takes the oldest %(most)s runs, up to #%(last)s. Repeat the action for the other %(left)s."
        )
        skipped.append(text % {"most": number(MOST_RUNS), "last": runs[-1].pk, "left": number(left)})

    if runs and "post" not in request.POST:
        kept = (ACTION_CHECKBOX_NAME, "action", "select_across")
        hidden = [(name, value) for name in kept for value in request.POST.getlist(name)]
        context = {
            "title": bulk.title,
            "question": ngettext("This applies to %s run.", "This applies to %s runs.", len(runs)) % number(len(runs)),
            "runs": [(admin.viewer(request).page(Workflow, run.pk), str(run)) for run in runs[:_MOST_NAMED]],
            "more_runs": len(runs) > _MOST_NAMED,
            "details": [bulk.warning, *skipped],
            "hidden": [*hidden, staleness.hidden_field(runs)],
            "submit": bulk.title,
            "back_url": request.get_full_path(),
        }
        return admin.render(request, "django_queuety/confirm.html", bulk.title, context)

    refusals = bulk.act(runs)
    if len(runs) > len(refusals):
        admin.message_user(request, bulk.done % number(len(runs) - len(refusals)), messages.SUCCESS)
    skipped += list(refusals.values())[:_MOST_NAMED]
    if further := list(refusals)[_MOST_NAMED:]:
        skipped.append(_("Also skipped: %s.") % _ids(further, len(further)))
    for sentence in skipped:
        admin.message_user(request, sentence, messages.WARNING)
    return None


def _in_status(selection: QuerySet[Workflow], status: str, count: int) -> str:
    ids = selection.filter(status=status).order_by("pk").values_list("pk", flat=True)[:_MOST_NAMED]
    text = ngettext(
        "%(count)s run is skipped, because it is %(status)s: %(ids)s.",
        "%(count)s runs are skipped, because they are %(status)s: %(ids)s.",
        count,
    )
    return text % {"count": number(count), "status": RunStatus(status).label, "ids": _ids(list(ids), count)}


def _ids(first: Sequence[int], count: int) -> str:
    named = ", ".join(f"#{pk}" for pk in first[:_MOST_NAMED])
    if count <= _MOST_NAMED:
        return named
    return _("%(ids)s and %(more)s more") % {"ids": named, "more": number(count - _MOST_NAMED)}

"""From reports to what the templates show. Users' data is dropped here, so that no template can leak it."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from django.utils.translation import gettext as _

from django_queuety import kinds
from django_queuety.admin import marks
from django_queuety.admin.viewer import Viewer
from django_queuety.definition.options import Options
from django_queuety.models import Job, Step
from django_queuety.reports import timeline, wording
from django_queuety.reports.failures import FailureGroup, next_retry
from django_queuety.reports.steps import StepSummary, is_race
from django_queuety.reports.timeline import BranchTimes
from django_queuety.text import storable
from django_queuety.vocabulary import ForEachMode, JobStatus, StepStatus

Card = dict[str, Any]

_MOST_TIMELINES = 3
_MESSAGE_SHOWN = 600
_TRACEBACK_SHOWN = 6_000
_ALWAYS_SHOWN = ("queue", "max_attempts")
_TIMES = ("backoff_base", "timeout", "deadline")


def step_cards(viewer: Viewer, summaries: Sequence[StepSummary], now_us: int) -> list[Card]:
    narrow = [one.step for one in summaries if one.is_fan_out and one.step.total <= timeline.MOST_BRANCHES]
    branches = timeline.timelines(narrow[-_MOST_TIMELINES:], now_us, with_data=viewer.sees_data)
    return [_card(viewer, summary, branches.get(summary.step.pk, []), now_us) for summary in summaries]


def _card(viewer: Viewer, summary: StepSummary, branches: list[BranchTimes], now_us: int) -> Card:
    step = summary.step
    card = {
        "id": str(step.pk),
        "visit": step.visit,
        "name": step.name,
        "kind": step.get_kind_display(),
        "follows": kinds.named(step.kind).role is not kinds.Role.VISIT,
        "status": step.status,
        "badge": marks.badge(step.status, step.get_status_display()),
        "url": viewer.page(Step, step.pk),
        "jobs_url": viewer.jobs(step=step.pk) if step.total != 1 else "",
        "job_url": viewer.page(Job, step.job_id(0)) if step.total == 1 and step.expanded else "",
        "handlers": [handler.path for handler in summary.plan.handlers[:10] if handler.path],
        "elapsed": wording.duration(summary.elapsed_us),
        "options": _options(summary),
        "reason": summary.reason,
    }
    if summary.is_fan_out:
        counts = marks.branch_counts(step)
        card |= {
            "mode": _mode(summary),
            "bar": marks.bar(counts),
            "total": wording.number(step.total),
            "counts": [
                (status, wording.number(count), viewer.jobs(step=step.pk, status=status.value) if count else "")
                for status, count in counts.items()
            ],
            "figures": _figures(summary, now_us),
            "winner": summary.winner,
            "is_race": is_race(step),
            "winner_url": summary.winner and viewer.page(Job, summary.winner.job_id),
            "timeline": _timeline(viewer, summary, branches),
        }
    return card


def _mode(summary: StepSummary) -> str:
    if summary.plan.mode == ForEachMode.QUORUM:
        return _("quorum of %s") % wording.number(summary.plan.quorum or 0)
    return _("all") if summary.plan.mode == ForEachMode.ALL else _("first success")


def _options(summary: StepSummary) -> list[str]:
    """Those that differ from the default, under the names that users write."""
    shown: dict[str, None] = {}
    for handler in summary.plan.handlers:
        for field in fields(Options):
            value = getattr(handler.options, field.name)
            if value != field.default or field.name in _ALWAYS_SHOWN:
                shown[storable(f"{field.name}={_option_value(field.name, value)}", 240)] = None
    return list(shown)


def _option_value(name: str, value: Any) -> str:
    if name == "retry_on":
        return f"[{', '.join(path.rpartition('.')[2] for path in value)}]"
    if isinstance(value, list):
        return f"[{', '.join(map(wording.seconds, value))}]"
    return wording.seconds(value) if name in _TIMES else str(value)


def _figures(summary: StepSummary, now_us: int) -> list[tuple[str, str]]:
    step, pace, figures = summary.step, summary.pace, []
    if pace:
        figures.append((_("Throughput"), wording.rate(pace.per_second)))
    if pace and pace.left_us is not None:
        figures.append((_("Time left"), _("about %s") % wording.duration(pace.left_us)))
    if summary.tolerated:
        figures.append((_("Failures tolerated"), wording.number(summary.tolerated)))
    if step.status == StepStatus.RUNNING and step.deadline_us:
        figures.append((_("Deadline"), wording.ahead(step.deadline_us, now_us)))
    return figures


def _timeline(viewer: Viewer, summary: StepSummary, branches: list[BranchTimes]) -> Card | None:
    spans = [span for branch in branches for span in branch.spans]
    if not spans:
        return None
    start = min(span.start_us for span in spans)
    length = max(1, max(span.end_us for span in spans) - start)

    def shape(span: timeline.Span) -> tuple[str, str, str, str]:
        width = max(0.5, 100 * (span.end_us - span.start_us) / length)
        left = min(100 * (span.start_us - start) / length, 100 - width)
        return span.status, f"{left:.2f}", f"{width:.2f}", wording.duration(span.end_us - span.start_us)

    has_items = summary.plan.kind.has_items
    rows = [
        {
            "index": str(branch.index),
            "url": viewer.page(Job, branch.job_id),
            "label": branch.item and branch.item.line if has_items else summary.plan.handler(branch.index).path,
            "status": JobStatus(branch.status),
            "won": is_race(summary.step) and branch.index == summary.step.winner_index,
            "shapes": [shape(span) for span in branch.spans],
        }
        for branch in branches
    ]
    return {"rows": rows, "length": wording.duration(length)}


def failure_cards(viewer: Viewer, groups: Sequence[FailureGroup]) -> list[Card]:
    cards = []
    for group in groups:
        card = {
            "id": f"{group.step.pk}-{group.cause}",
            "count": group.count,
            "shown_count": wording.number(group.count),
            "error_type": group.error_type,
            "step": group.step.name,
            "index": str(group.index),
            "jobs_url": viewer.jobs(step=group.step.pk, cause=group.cause),
            "job_url": viewer.page(Job, group.job_id),
        }
        if viewer.sees_data:
            card |= {
                "place": group.place,
                "message": storable(group.message, _MESSAGE_SHOWN),
                "traceback": storable(group.traceback, _TRACEBACK_SHOWN),
            }
        cards.append(card)
    return cards


def setback_card(viewer: Viewer, step: Step) -> Card | None:
    """The error behind a wait for another attempt, which no failure group has yet."""
    job = next_retry(step) if step.status == StepStatus.RUNNING else None
    if job is None:
        return None
    message = storable(job.error_message, _MESSAGE_SHOWN) if viewer.sees_data else ""
    return {"url": viewer.page(Job, job.pk), "index": str(job.index), "error_type": job.error_type, "message": message}

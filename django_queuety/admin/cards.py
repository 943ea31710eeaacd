"""From reports to what the templates show. Users' data is dropped here, so that no template can leak it."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_queuety import kinds
from django_queuety.admin import marks
from django_queuety.admin.viewer import Viewer
from django_queuety.definition.options import Options
from django_queuety.models import Job, Step, Workflow
from django_queuety.reports import timeline, wording
from django_queuety.reports.branches import branches, has_children, is_undo, is_wait, shown_name, shown_status
from django_queuety.reports.failures import FailureGroup, next_retry
from django_queuety.reports.steps import StepSummary, is_race
from django_queuety.reports.timeline import BranchTimes
from django_queuety.text import printable, storable
from django_queuety.vocabulary import ForEachMode, JobStatus, RunStatus, StepStatus

Card = dict[str, Any]

_MOST_TIMELINES = 3
_MESSAGE_SHOWN = 600
_CHILD_ERROR_SHOWN = 240
_TRACEBACK_SHOWN = 6_000
_ALWAYS_SHOWN = ("queue", "max_attempts")
_TIMES = ("backoff_base", "timeout", "deadline", "duration")
# The settings that a card shows beside the options. The rest have a place of their own.
_SETTINGS = ("duration", "until_key", "event", "timeout", "on_timeout", "on_reject", "permission")
_KEY_SETTINGS = ("show", "input_keys", "output_keys")


def step_cards(viewer: Viewer, summaries: Sequence[StepSummary], now_us: int) -> list[Card]:
    fan_outs = [one.step for one in summaries if one.is_fan_out and not one.step.is_parked]
    narrow = [step for step in fan_outs if step.total <= timeline.MOST_BRANCHES]
    times = timeline.timelines(narrow[-_MOST_TIMELINES:], now_us, with_data=viewer.sees_data)
    return [_card(viewer, summary, times.get(summary.step.pk, []), now_us) for summary in summaries]


def _card(viewer: Viewer, summary: StepSummary, times: list[BranchTimes], now_us: int) -> Card:
    step = summary.step
    card = {
        "id": str(step.pk),
        "visit": step.visit,
        "name": shown_name(step),
        "kind": step.get_kind_display(),
        "follows": kinds.named(step.kind).role is not kinds.Role.VISIT,
        "status": step.status,
        "badge": marks.step_badge(step),
        "url": viewer.page(Step, step.pk),
        "jobs_url": viewer.jobs(step=step.pk) if step.total != 1 and not is_wait(step) else "",
        "job_url": viewer.page(Job, step.job_id(0)) if step.total == 1 and step.expanded else "",
        "is_wait": is_wait(step),
        "has_children": has_children(step),
        "children": _children(viewer, summary),
        "children_url": viewer.runs(parent=step.workflow_id) if len(summary.children) < step.next_index else "",
        "handlers": [handler.path for handler in summary.plan.handlers[:10] if handler.path],
        "elapsed": wording.duration(summary.elapsed_us),
        "options": _options(summary),
        "reason": summary.reason,
        "decision": summary.decision,
        "comment": summary.decision and printable(summary.decision.comment, multiline=True),
    }
    if summary.is_fan_out:
        counts = marks.branch_counts(step)
        card |= {
            "mode": "" if is_undo(step) else _mode(summary),
            "bar": marks.bar(marks.branch_tones(step)),
            "total": wording.number(step.total),
            "counts": [
                (
                    *shown_status(step, status),
                    wording.number(count),
                    viewer.jobs(step=step.pk, status=status.value) if count else "",
                )
                for status, count in counts.items()
            ],
            "figures": _figures(summary, now_us),
            "winner": summary.winner,
            "is_race": is_race(step),
            "winner_url": summary.winner and viewer.page(Job, summary.winner.job_id),
            "timeline": _timeline(viewer, summary, times),
        }
    return card


def _children(viewer: Viewer, summary: StepSummary) -> list[Card]:
    return [
        {
            "index": str(child.index),
            "job_url": viewer.page(Job, child.job_id),
            "link": marks.link(viewer.page(Workflow, child.run.pk), child.run),
            "badge": marks.run_badges(child.run),
            "step": "" if child.run.status == RunStatus.COMPLETED else child.step.name,
            "reason": child.reason,
            "error": storable(child.run.error, _CHILD_ERROR_SHOWN) if viewer.sees_data else "",
        }
        for child in summary.children
    ]


def _mode(summary: StepSummary) -> str:
    if summary.plan.mode == ForEachMode.QUORUM:
        return _("quorum of %s") % wording.number(summary.plan.quorum or 0)
    return _("all") if summary.plan.mode == ForEachMode.ALL else _("first success")


def _options(summary: StepSummary) -> list[str]:
    """Those that differ from the default, under the names that users write."""
    plan = summary.plan
    # A parked step has no queue and no attempts, and only a fan-out has a use for the options that are left.
    always = () if plan.is_parked else _ALWAYS_SHOWN
    handlers = plan.handlers if summary.is_fan_out or not plan.is_parked else ()
    pairs = [
        (field.name, value)
        for handler in handlers
        for field in fields(Options)
        if (value := getattr(handler.options, field.name)) != field.default or field.name in always
    ]
    pairs += [(name, plan.settings[name]) for name in _SETTINGS if plan.settings.get(name) is not None]
    pairs += [(name, f"[{', '.join(keys)}]") for name in _KEY_SETTINGS if (keys := plan.settings.get(name))]
    if plan.undo and not plan.has_children:
        pairs.append(("undo", plan.undo.path))
    return list(dict.fromkeys(storable(f"{name}={_option_value(name, value)}", 240) for name, value in pairs))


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
    if summary.tolerated and not is_undo(step):
        figures.append((_("Failures tolerated"), wording.number(summary.tolerated)))
    if step.status == StepStatus.RUNNING and step.deadline_us:
        figures.append((_("Deadline"), wording.ahead(step.deadline_us, now_us)))
    return figures


def _timeline(viewer: Viewer, summary: StepSummary, times: list[BranchTimes]) -> Card | None:
    spans = [span for branch in times for span in branch.spans]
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
        for branch in times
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
            "unit": _unit(group),
            "step": shown_name(group.step),
            "child": group.child and marks.link(viewer.page(Workflow, group.child.pk), group.child),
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


def _unit(group: FailureGroup) -> str:
    """What the group's count is a count of."""
    if has_children(group.step):
        return ngettext("child run", "child runs", group.count)
    if is_undo(group.step):
        return ngettext("undo", "undos", group.count)
    return _("wait") if is_wait(group.step) else ngettext("job", "jobs", group.count)


def setback_card(viewer: Viewer, step: Step) -> Card | None:
    """The error behind a wait for another attempt, which no failure group has yet."""
    job = next_retry(step) if step.status == StepStatus.RUNNING else None
    if job is None:
        return None
    message = storable(job.error_message, _MESSAGE_SHOWN) if viewer.sees_data else ""
    index = branches({job.pk: step})[job.pk].index
    return {"url": viewer.page(Job, job.pk), "index": str(index), "error_type": job.error_type, "message": message}

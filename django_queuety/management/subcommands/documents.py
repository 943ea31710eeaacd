"""Runs as `--json` gives them. Scripts rely on these keys, which docs/commands.md lists."""

from typing import Any

from django_queuety.models import Step, Workflow
from django_queuety.reports.approvals import shown_values
from django_queuety.reports.branches import counts
from django_queuety.reports.children import Child
from django_queuety.reports.failures import FailureGroup
from django_queuety.reports.previews import Preview
from django_queuety.reports.reasons import Reason
from django_queuety.reports.runs import RunReport
from django_queuety.reports.steps import StepSummary, Winner
from django_queuety.reports.undos import UndoReport
from django_queuety.reports.waits import Awaited, awaited, unread_events
from django_queuety.units import SECOND, to_datetime

Document = dict[str, Any]

_RUN_KEYS = ("id", "name", "status", "error", "created_at", "finished_at", "idempotency_key", "unique_key")


def run_document(run: Workflow, current: Step, reason: Reason | None, now_us: int) -> Document:
    wait = awaited(current, run.plan_of(current), now_us)
    return _pick(run, *_RUN_KEYS, "parent_id", "root_id", "undo_status") | {
        "step": _step_row(current),
        "reason": _reason(reason),
        "wait": wait and _wait(wait),
    }


def report_document(report: RunReport) -> Document:
    shown = shown_values(report.run.pk, report.wait.show) if report.wait else []
    return run_document(report.run, report.current.step, report.reason, report.now_us) | {
        "steps": [_step(summary) for summary in report.steps],
        "earlier_visits": report.earlier_visits,
        "failures": [_failure(group) for group in report.failures],
        "shown": _whole(dict(shown)),
        "unread_events": unread_events(report.run),
        "undo": report.undo and _undo(report.undo),
    }


def _step_row(step: Step) -> Document:
    """A parked step is on no queue."""
    queue = None if step.is_parked else step.queue
    return _pick(step, "name", "kind", "status") | {"queue": queue} | counts(step)._asdict()


def _reason(reason: Reason | None) -> Document | None:
    return None if reason is None else {"code": reason.code, "message": reason.sentence}


def _wait(wait: Awaited) -> Document:
    until = None if wait.until_us is None else to_datetime(wait.until_us)
    known = {"for": wait.what.value, "visit": wait.step.visit, "until": until}
    return known | _pick(wait, "event", "prompt", "show", "permission")


def _undo(undo: UndoReport) -> Document:
    return _pick(undo, "status", "whole", "total", "succeeded", "failed", "visits_left") | {"message": undo.sentence}


def _child(child: Child) -> Document:
    place = {"index": child.index, "step": child.step.name, "reason": _reason(child.reason)}
    return _pick(child.run, "id", "name", "status", "error", "undo_status") | place


def _step(summary: StepSummary) -> Document:
    step, pace = summary.step, summary.pace
    return {
        **_step_row(step),
        **_pick(step, "visit", "mode", "quorum", "settled", "error"),
        "children": [_child(child) for child in summary.children],
        "winner": summary.winner and _winner(summary.winner),
        "decision": summary.decision and _pick(summary.decision, "approved", "by", "comment"),
        "elapsed_seconds": summary.elapsed_us / SECOND,
        "per_second": pace and round(pace.per_second, 3),
        "seconds_left": None if pace is None or pace.left_us is None else pace.left_us / SECOND,
    }


def _winner(winner: Winner) -> Document:
    return _pick(winner, "index", "job_id") | _whole({"item": winner.item, "output": winner.output})


def _whole(values: dict[str, Preview | None]) -> Document:
    """A value that was too long to be read whole is left out: a script must not take its start for all of it."""
    return {key: one.value for key, one in values.items() if one and not one.cut}


def _failure(group: FailureGroup) -> Document:
    sample = _pick(group, "count", "error_type", "place", "index", "job_id", "traceback")
    return {
        "step": group.step.name,
        "error_message": group.message,
        "child_id": group.child and group.child.pk,
        **sample,
    }


def _pick(source: object, *names: str) -> Document:
    return {name: getattr(source, name) for name in names}

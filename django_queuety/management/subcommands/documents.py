"""Runs as `--json` gives them. Scripts rely on these keys, which docs/commands.md lists."""

from typing import Any

from django_queuety.models import Step, Workflow
from django_queuety.reports.failures import FailureGroup
from django_queuety.reports.previews import Preview
from django_queuety.reports.reasons import Reason
from django_queuety.reports.runs import RunReport
from django_queuety.reports.steps import StepSummary, Winner
from django_queuety.units import SECOND

Document = dict[str, Any]

COUNTS = ("total", "succeeded", "failed", "running", "waiting", "superseded")


def run_document(run: Workflow, current: Step, reason: Reason | None) -> Document:
    return _pick(run, "id", "name", "status", "error", "created_at", "finished_at", "idempotency_key", "unique_key") | {
        "step": _pick(current, "name", "kind", "status", "queue", *COUNTS),
        "reason": reason and {"code": reason.code, "message": reason.sentence},
    }


def report_document(report: RunReport) -> Document:
    return run_document(report.run, report.current.step, report.reason) | {
        "steps": [_step(summary) for summary in report.steps],
        "earlier_visits": report.earlier_visits,
        "failures": [_failure(group) for group in report.failures],
    }


def _step(summary: StepSummary) -> Document:
    step, pace = summary.step, summary.pace
    return _pick(step, "name", "kind", "status", "queue", *COUNTS, "visit", "mode", "quorum", "settled", "error") | {
        "winner": summary.winner and _winner(summary.winner),
        "elapsed_seconds": summary.elapsed_us / SECOND,
        "per_second": pace and round(pace.per_second, 3),
        "seconds_left": None if pace is None or pace.left_us is None else pace.left_us / SECOND,
    }


def _winner(winner: Winner) -> Document:
    """A value that was too long to be read whole is left out: a script must not take its start for all of it."""
    values: dict[str, Preview | None] = {"item": winner.item, "output": winner.output}
    return _pick(winner, "index", "job_id") | {key: one.value for key, one in values.items() if one and not one.cut}


def _failure(group: FailureGroup) -> Document:
    sample = _pick(group, "count", "error_type", "place", "index", "job_id", "traceback")
    return {"step": group.step.name, "error_message": group.message, **sample}


def _pick(source: object, *names: str) -> Document:
    return {name: getattr(source, name) for name in names}

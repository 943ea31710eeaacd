"""What a project can read about its runs. It works in format 1 too."""

import hashlib
import io
import json

from django.core.management import call_command

from django_queuety.models import Workflow

RUN = ("pk", "status", "state", "error", "idempotency_key", "unique_key", "created_at", "finished_at")
STEP = ("name", "kind", "status", "mode", "quorum", "total", "succeeded", "failed", "running", "waiting", "superseded")
JOB = ("index", "status", "item", "output", "error_type", "error_message")
ATTEMPT = ("number", "error_type", "error_message", "place", "traceback")
LONGEST = 400


def read():
    """It holds no time of the engine's clock, because the test moves those."""
    stats = io.StringIO()
    call_command("queuety", "stats", "--json", stdout=stats)
    queues = json.loads(stats.getvalue())["queues"]
    return {
        "runs": {run.name: _run(run) for run in Workflow.objects.order_by("pk")},
        "queues": {name: [queue["backlog"], queue["delayed"], queue["running"]] for name, queue in queues.items()},
    }


def _run(run):
    return {
        **{name: _brief(getattr(run, name)) for name in RUN},
        "steps": [
            {
                "facts": _brief([*_values(step, STEP), step.winner and step.winner.index]),
                "jobs": _brief([_job(job) for job in step.jobs.all()]),
            }
            for step in run.steps.all()
        ],
    }


def _job(job):
    duration = job.started_at and job.finished_at and job.finished_at - job.started_at
    return [*_values(job, JOB), duration, [_values(attempt, ATTEMPT) for attempt in job.attempts.all()]]


def _values(row, names):
    return [getattr(row, name) for name in names]


def _brief(value):
    text = ascii(value)
    return text if len(text) <= LONGEST else f"SHA-256 {hashlib.sha256(text.encode()).hexdigest()}"

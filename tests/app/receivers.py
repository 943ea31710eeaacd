"""Writes a SignalRecord for each of the four signals."""

import os

from django_queuety import signals
from django_queuety.models import Workflow
from tests.app.models import SignalRecord

NAMES = {
    getattr(signals, name): name
    for name in ("workflow_completed", "workflow_failed", "workflow_cancelled", "for_each_settled")
}


def record(signal, workflow, step=None, error="", **kwargs):
    SignalRecord.objects.create(
        signal=NAMES[signal],
        workflow_id=workflow.pk,
        status=workflow.status,
        step=step.name if step else "",
        error=str(error),
        pid=os.getpid(),
    )


def connect():
    for signal in NAMES:
        signal.connect(record, sender=Workflow)


def disconnect():
    for signal in NAMES:
        signal.disconnect(record, sender=Workflow)

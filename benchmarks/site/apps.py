import os
from typing import Any

from django.apps import AppConfig

from benchmarks.site import journal
from django_queuety.signals import workflow_completed


def note_completion(workflow: Any, **kwargs: object) -> None:
    journal.write("completed", workflow.pk)


class BenchConfig(AppConfig):
    name = "benchmarks.site"
    label = "bench"

    def ready(self) -> None:
        if "BENCH_RECEIVER" in os.environ:
            workflow_completed.connect(note_completion)

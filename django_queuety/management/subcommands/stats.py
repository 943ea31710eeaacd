from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict, astuple

from django.core.management.base import CommandError

from django_queuety.management import arguments
from django_queuety.management.subcommands.base import Subcommand
from django_queuety.management.terminal import Terminal
from django_queuety.reports.queues import QueueStats, queue_stats, taking_work
from django_queuety.reports.workers import live_fleet

# For each field of QueueStats, in order: its heading, and its metric's help.
_FIELDS = {
    "backlog": ("BACKLOG", "Jobs that are due and have not started."),
    "delayed": ("DELAYED", "Jobs that wait for a dispatch delay or a backoff."),
    "running": ("RUNNING", "Jobs that workers hold."),
    "oldest_wait_seconds": ("OLDEST WAIT (S)", "How long the oldest job of the backlog has been due."),
    "succeeded_last_minute": ("SUCCEEDED/MIN", "Jobs that succeeded in the last minute."),
    "failed_last_minute": ("FAILED/MIN", "Jobs that failed for good in the last minute."),
    "workers": ("WORKERS", "Live workers that serve the queue."),
}


class Stats(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--queues", type=arguments.names, metavar="A,B", help="Show these queues, even if they are idle.")
        add("--prometheus", action="store_true", help="Print Prometheus's text format.")

    def run(self, options: Namespace, out: Terminal) -> None:
        if options.json and options.prometheus:
            raise CommandError("Give --json or --prometheus, not both.")
        fleet = taking_work(live_fleet())
        queues = queue_stats(fleet, options.queues or ())
        if options.json:
            out.json({"workers": len(fleet.workers), "queues": {name: asdict(stats) for name, stats in queues.items()}})
        elif options.prometheus:
            for line in _exposition(len(fleet.workers), queues):
                out.line(line)
        else:
            rows = ([name, *(f"{value:,.0f}" for value in astuple(stats))] for name, stats in queues.items())
            out.table(["QUEUE", *(heading for heading, _ in _FIELDS.values())], rows)


def _exposition(workers: int, queues: dict[str, QueueStats]) -> Iterator[str]:
    yield from _gauge("queuety_workers", "Live workers.", {"": workers})
    for field, (_, description) in _FIELDS.items():
        samples = {_labels(name): getattr(stats, field) for name, stats in queues.items()}
        yield from _gauge(f"queuety_queue_{field}", description, samples)


def _gauge(metric: str, description: str, samples: dict[str, float]) -> Iterator[str]:
    yield f"# HELP {metric} {description}"
    yield f"# TYPE {metric} gauge"
    for labels, value in samples.items():
        yield f"{metric}{labels} {value}"


def _labels(queue: str) -> str:
    escaped = queue.replace("\\", "\\\\").replace('"', '\\"')
    return f'{{queue="{escaped}"}}'

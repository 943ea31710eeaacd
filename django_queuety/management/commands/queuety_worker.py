from argparse import ArgumentParser
from dataclasses import fields
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from django_queuety import db
from django_queuety.exceptions import QueuetyError
from django_queuety.management.arguments import count, duration, names
from django_queuety.management.database import require_tables, wait_for_tables
from django_queuety.worker import child_life, launch, log
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.coordinator import Coordinator

_DEFAULTS = WorkerConfig()


def _seconds(value: object) -> float:
    return duration(value).total_seconds()


class Command(BaseCommand):
    help = "Run workflow jobs and deliver signals, until SIGTERM or Ctrl-C."

    _command: tuple[str, ...] = ()

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--processes", type=count, help=f"Processes that run handlers (default {_DEFAULTS.processes}).")
        add("--threads", type=count, help=f"def handlers at once in each process (default {_DEFAULTS.threads}).")
        add("--async-slots", type=count, help=f"async handlers at once in each (default {_DEFAULTS.async_slots}).")
        add("--queues", type=names, metavar="A,B", help="Serve only these queues (default: all).")
        add("--burst", action="store_true", help="Exit once nothing is due or running.")
        add("--grace", type=_seconds, help=f"Seconds for running jobs to finish (default {_DEFAULTS.grace:g}).")
        add("--max-jobs", type=count, help="Replace a process after this many jobs.")
        add("--max-memory-mb", type=count, help="Replace a process once it uses more memory than this.")

    def run_from_argv(self, argv: list[str]) -> None:
        self._command = launch.repeatable_command(argv)
        super().run_from_argv(argv)

    def execute(self, *args: Any, **options: Any) -> Any:
        if launch.is_child():  # Its parent has run the system checks.
            child_life.main()
        return super().execute(*args, **options)

    def handle(self, *args: Any, **options: Any) -> None:
        if options["queues"] is not None:  # call_command() passes keyword arguments unparsed.
            options["queues"] = names(options["queues"])
        given = {one.name: options[one.name] for one in fields(WorkerConfig) if options.get(one.name) is not None}
        config = WorkerConfig(**given, command=self._command)
        connection = db.connection()
        if connection.in_atomic_block or (connection.vendor == "sqlite" and connection.is_in_memory_db()):  # type: ignore[attr-defined]
            raise CommandError(
                "A worker's processes cannot see an open transaction or an in-memory database. "
                "In a test, use django_queuety.testing.drain()."
            )
        log.configure(config.verbosity)
        if config.burst:  # Whoever runs it is waiting for it to end.
            require_tables()
        elif not wait_for_tables():
            return
        try:
            Coordinator(config).run()
        except QueuetyError as error:
            raise CommandError(error) from error

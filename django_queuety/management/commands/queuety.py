import copy
import io
import os
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from django.core.exceptions import ImproperlyConfigured, ObjectDoesNotExist
from django.core.management.base import BaseCommand, CommandError
from django.db import Error

from django_queuety import api, checks, db
from django_queuety.exceptions import QueuetyError
from django_queuety.management.database import require_tables
from django_queuety.management.subcommands.decide import Decide
from django_queuety.management.subcommands.dispatch import Dispatch
from django_queuety.management.subcommands.health import Health
from django_queuety.management.subcommands.listing import List
from django_queuety.management.subcommands.operate import Operate
from django_queuety.management.subcommands.prune import Prune
from django_queuety.management.subcommands.send_event import SendEvent
from django_queuety.management.subcommands.stats import Stats
from django_queuety.management.subcommands.status import Status
from django_queuety.management.terminal import Terminal
from django_queuety.text import printable

_SUBCOMMANDS = (
    Dispatch("dispatch", "Start a run of a workflow."),
    List("list", "List runs, newest first."),
    Status("status", "Show a run's steps, its failures, and what it waits for."),
    Operate("retry", "Run a failed run's failed and missing branches again, and any failed undos.", api.retry_workflow),
    Operate("cancel", "End a running, paused or failed run, and undo it.", api.cancel_workflow),
    Operate("pause", "Start no further job of a run.", api.pause_workflow),
    Operate("resume", "Let a paused run go on.", api.resume_workflow),
    Operate("wake", "End a run's sleep now.", api.wake_workflow),
    SendEvent("send-event", "Send an event to a run."),
    Decide("approve", "Approve a run's open approval.", api.approve_workflow),
    Decide("reject", "Reject a run's open approval.", api.reject_workflow),
    Stats("stats", "Show each queue's backlog, oldest wait, throughput and workers."),
    Health("health", "Exit with 1 unless a live worker serves the queues."),
    Prune("prune", "Delete old completed and cancelled runs."),
)
# What a shell reports for a process that these signals end.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


class Command(BaseCommand):
    help = "Dispatch, inspect and operate workflow runs."
    # The project's other checks import all its views, which would make `health` slow.
    requires_system_checks = [checks.TAG]

    def add_arguments(self, parser: ArgumentParser) -> None:
        django_options = [action for action in parser._actions if action.dest != "help"]
        choices = parser.add_subparsers(title="subcommands", required=True, metavar="SUBCOMMAND")
        _omit_usage_from_errors(parser)
        for subcommand in _SUBCOMMANDS:
            child = choices.add_parser(subcommand.name, help=subcommand.help, description=subcommand.help)
            subcommand.add_arguments(child)
            child.add_argument("--json", action="store_true", help="Print JSON.")
            readers = {action.dest: action.type for action in child._actions if action.type}
            child.set_defaults(subcommand=subcommand, readers=readers)
            _omit_usage_from_errors(child)
            for action in map(copy.copy, django_options):
                # With no default of its own, it leaves a value that was given before the subcommand.
                action.default = action.help = SUPPRESS
                child._add_action(action)

    def run_from_argv(self, argv: list[str]) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            super().run_from_argv(argv)
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit fails too.
            sys.exit(_BROKEN_PIPE)

    def handle(self, *args: Any, **options: Any) -> None:
        out = Terminal(self.stdout, quiet=options["verbosity"] == 0)
        try:
            _run(options, out)
        except (CommandError, ImproperlyConfigured, ObjectDoesNotExist, QueuetyError) as error:
            raise CommandError(printable(" ".join(str(error).split()))) from error
        finally:
            out.clear_progress()


def _run(options: dict[str, Any], out: Terminal) -> None:
    for name, read in options["readers"].items():  # `call_command` passes keyword arguments unparsed.
        try:
            options[name] = None if options[name] is None else read(options[name])
        except ArgumentTypeError as error:
            raise CommandError(f"{name} {error}") from None
    try:
        options["subcommand"].run(Namespace(**options), out)
    except Error as error:
        # Asked only now, because it loads every migration of the project.
        if not db.connection().in_atomic_block:
            require_tables()
        raise CommandError(f"The database refused: {error}") from error


def _omit_usage_from_errors(parser: ArgumentParser) -> None:
    parser.print_usage = lambda file=None: None  # type: ignore[method-assign]

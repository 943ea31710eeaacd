from argparse import ArgumentParser, Namespace
from importlib import import_module

from django.core.management.base import CommandError
from django.utils import timezone

from django_queuety.builder import WorkflowBuilder
from django_queuety.conf import did_you_mean
from django_queuety.management import arguments, json_input
from django_queuety.management.subcommands.base import Subcommand, announce
from django_queuety.management.terminal import Terminal


class Dispatch(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("path", metavar="PATH", help="A module-level workflow, such as shop.workflows.send_invoices.")
        add("--state", metavar="JSON", help="The first state, as a JSON object (default: {}).")
        add("--state-file", metavar="FILE", help="Read that object from a file, or from standard input for -.")
        add("--idempotency-key", metavar="KEY", help="Start nothing if any run of this workflow has this key.")
        add("--unique-key", metavar="KEY", help="Start nothing if a running or paused one has this key.")
        add("--delay", type=arguments.duration, metavar="TIME", help="Start after this long, such as 90s or 2h.")

    def run(self, options: Namespace, out: Terminal) -> None:
        flow = _find(options.path)
        state = json_input.read("--state", options.state, options.state_file, object_only=True)
        began = timezone.now()
        try:
            run = flow.dispatch(
                state, idempotency_key=options.idempotency_key, unique_key=options.unique_key, delay=options.delay
            )
        except ValueError as error:
            raise CommandError(error) from error
        has_key = options.idempotency_key is not None or options.unique_key is not None
        # A new run is stamped by this process's clock, during the call.
        if has_key and not options.json and not began <= run.created_at <= timezone.now():
            out.note(f"Nothing was started: run {run.pk} already holds the key.")
        announce(run, options, out)


def _find(path: str) -> WorkflowBuilder:
    module_name, _, name = path.strip().replace(":", ".").rpartition(".")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise CommandError(f"PATH must be a dotted path, such as shop.workflows.send_invoices, not {path!r}.")
    try:
        module = import_module(module_name)
        found = getattr(module, name, None)
    except Exception as error:  # Importing runs the project's code.
        raise CommandError(f"Cannot import {module_name}: {type(error).__name__}: {error}") from error
    if isinstance(found, WorkflowBuilder):
        return found
    known = [key for key, value in vars(module).items() if isinstance(value, WorkflowBuilder)]
    hint = did_you_mean(name, known) if known else "PATH is a module, then the name of a workflow in it."
    raise CommandError(f"{module_name} has no workflow {name!r}. {hint}")

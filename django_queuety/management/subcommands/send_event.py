from argparse import ArgumentParser, Namespace
from json import JSONDecodeError

from django.core.management.base import CommandError

from django_queuety import api
from django_queuety.management import json_input
from django_queuety.management.subcommands.base import Subcommand
from django_queuety.management.subcommands.labels import add_label
from django_queuety.management.terminal import Terminal


class SendEvent(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add_label(parser)
        add = parser.add_argument
        add("event", metavar="EVENT", help="The name that the run's wait_for_event step was given.")
        add("--payload", metavar="JSON", help="Any JSON value (default: null).")
        add("--payload-file", metavar="FILE", help="Read that value from a file, or from standard input for -.")
        add("--idempotency-key", metavar="KEY", help="Send nothing if the run has had an event with this key.")

    def run(self, options: Namespace, out: Terminal) -> None:
        payload = _payload(options)
        run_id = options.id.checked_id()
        try:
            sent = api.send_event(run_id, options.event, payload, idempotency_key=options.idempotency_key)
        except ValueError as error:
            raise CommandError(error) from error
        if options.json:
            out.json({"id": run_id, "event": options.event, "sent": sent})
        elif sent:
            out.note(f"Sent {options.event!r} to run {run_id}{', with the payload null' if payload is None else ''}.")
        else:
            out.note(f"Nothing was sent: run {run_id} has had an event with this key.")


def _payload(options: Namespace) -> object:
    try:
        return json_input.read("--payload", options.payload, options.payload_file)
    except CommandError as error:
        if options.payload is None or not isinstance(error.__cause__, JSONDecodeError):
            raise
        hint = """A string needs its own quotes, as in '"yes"'. For a file, use --payload-file."""
        raise CommandError(f"{error} {hint}") from error

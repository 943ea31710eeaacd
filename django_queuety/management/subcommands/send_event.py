from argparse import ArgumentParser, Namespace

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
        payload = json_input.read("--payload", options.payload, options.payload_file)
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

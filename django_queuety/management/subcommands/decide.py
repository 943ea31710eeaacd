from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass

from django_queuety.management import arguments
from django_queuety.management.subcommands.base import Subcommand, announce
from django_queuety.management.subcommands.labels import add_label
from django_queuety.management.terminal import Terminal
from django_queuety.models import Workflow


@dataclass(frozen=True)
class Decide(Subcommand):
    """Approve or reject."""

    decide: Callable[..., Workflow]

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_label(parser)
        add = parser.add_argument
        add("--by", metavar="NAME", help="Who decides. It is stored with the decision, and is not checked.")
        add("--comment", default="", metavar="TEXT", help="It is stored with the decision.")
        add("--visit", type=arguments.count, metavar="N", help="Decide only this visit's approval, as status names it.")

    def run(self, options: Namespace, out: Terminal) -> None:
        run = self.decide(options.id.checked_id(), by=options.by, comment=options.comment, visit=options.visit)
        announce(run, options, out)

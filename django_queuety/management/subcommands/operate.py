from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass

from django_queuety.management import arguments
from django_queuety.management.subcommands.base import Subcommand, announce
from django_queuety.management.terminal import Terminal
from django_queuety.models import Workflow


@dataclass(frozen=True)
class Operate(Subcommand):
    """Retry, cancel, pause, resume or wake."""

    operation: Callable[[int], Workflow]

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", metavar="ID", type=arguments.run_id, help="The run's id.")

    def run(self, options: Namespace, out: Terminal) -> None:
        announce(self.operation(options.id), options, out)

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass

from django_queuety.management.subcommands.base import Subcommand, announce
from django_queuety.management.subcommands.labels import add_label
from django_queuety.management.terminal import Terminal
from django_queuety.models import Workflow


@dataclass(frozen=True)
class Operate(Subcommand):
    """Retry, cancel, pause, resume or wake."""

    operation: Callable[[int], Workflow]

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_label(parser)

    def run(self, options: Namespace, out: Terminal) -> None:
        announce(self.operation(options.id.checked_id()), options, out)

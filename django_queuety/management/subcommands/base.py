from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass

from django_queuety.management.terminal import Terminal
from django_queuety.models import Workflow


@dataclass(frozen=True)
class Subcommand(ABC):
    name: str
    help: str

    @abstractmethod
    def add_arguments(self, parser: ArgumentParser) -> None:
        """Every subcommand gets `--json` besides."""

    @abstractmethod
    def run(self, options: Namespace, out: Terminal) -> None: ...


def announce(run: Workflow, options: Namespace, out: Terminal) -> None:
    """Say where a run stands after it was dispatched or operated."""
    if options.json:
        out.json({"id": run.pk, "name": run.name, "status": run.status})
    else:
        out.note(f"Run {run.pk} ({run.name}) is {run.status}.")

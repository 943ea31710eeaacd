from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass

from django_queuety.management.terminal import Terminal
from django_queuety.models import Workflow
from django_queuety.reports.reasons import Reason
from django_queuety.reports.rows import light_runs
from django_queuety.vocabulary import Hold, UndoStatus

_ERROR_LENGTH = 100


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
        out.note(standing(run))


def standing(run: Workflow) -> str:
    undo = {UndoStatus.RUNNING.value: " Its undos are running.", UndoStatus.FAILED.value: " An undo has failed."}
    return f"Run {run.pk} ({run.name}) is {_status_word(run)}.{undo.get(run.undo_status or '', '')}"


def status_of(run: Workflow) -> str:
    """For a table."""
    return f"{_status_word(run)} (undo {run.undo_status})" if run.undo_status else _status_word(run)


def _status_word(run: Workflow) -> str:
    return "held" if run.hold == Hold.PARENT else run.status


def note_on(run: Workflow, reason: Reason | None) -> str:
    """For a table: why the run waits, or else the start of its error."""
    if reason:
        return reason.sentence
    return run.error if len(run.error) <= _ERROR_LENGTH else f"{run.error[:_ERROR_LENGTH]}..."


def read_run(run_id: int) -> Workflow:
    run = light_runs().filter(pk=run_id).first()
    if run is None:
        raise Workflow.DoesNotExist(f"Workflow run {run_id} does not exist.")
    return run

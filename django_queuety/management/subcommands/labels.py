"""The run that a subcommand is to change. A label such as `index_site #42` must be right in both its parts."""

from argparse import ArgumentParser
from dataclasses import dataclass

from django.core.management.base import CommandError

from django_queuety.management import arguments
from django_queuety.management.subcommands.base import read_run


@dataclass(frozen=True)
class Label:
    name: str  # Empty if only the id was given.
    run_id: int

    def checked_id(self) -> int:
        if self.name and (run := read_run(self.run_id)).name != self.name:
            raise CommandError(f"Run {run.pk} is of the workflow {run.name!r}, not {self.name!r}. Nothing was changed.")
        return self.run_id


def add_label(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", type=_read, help="The run's id.")


def _read(value: object) -> Label:
    if isinstance(value, Label):  # Like every reader of arguments, it also takes its own result.
        return value
    name, _, _ = str(value).rpartition("#")
    return Label(name.strip(), arguments.run_id(value))

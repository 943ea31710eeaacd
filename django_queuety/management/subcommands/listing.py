from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator

from django_queuety.conf import did_you_mean
from django_queuety.management import arguments
from django_queuety.management.subcommands.base import Subcommand
from django_queuety.management.subcommands.documents import run_document
from django_queuety.management.terminal import Terminal, local_time
from django_queuety.models import Step, Workflow
from django_queuety.reports.pace import ended
from django_queuety.reports.reasons import Reason, why_waiting
from django_queuety.reports.runs import light_runs
from django_queuety.reports.steps import FAN_OUTS, current_steps
from django_queuety.reports.workers import live_fleet
from django_queuety.vocabulary import RunStatus

_PAGE = 500
_NOTE_LENGTH = 100


def _statuses(value: object) -> tuple[str, ...]:
    statuses = tuple(name.lower() for name in arguments.names(value))
    for status in statuses:
        if status not in RunStatus.values:
            raise ArgumentTypeError(f"{status!r} is not a status. {did_you_mean(status, RunStatus.values)}")
    return statuses


class List(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--status", type=_statuses, metavar="A,B", help=f"Only these, of: {', '.join(RunStatus.values)}.")
        add("--name", help="Only runs of the workflow with this name.")
        add("--limit", type=arguments.count, default=20, metavar="N", help="At most this many (default 20).")

    def run(self, options: Namespace, out: Terminal) -> None:
        found = list(_newest(options, options.limit + 1))
        shown = found[: options.limit]
        if options.json:
            out.json([run_document(*entry) for entry in shown])
        elif not found:
            out.note("No runs match." if options.status or options.name else "There are no runs.")
        else:
            out.table(("ID", "WORKFLOW", "STATUS", "STEP", "CREATED", "NOTE"), (_row(*entry) for entry in shown))
            if len(found) > len(shown):
                out.note("There are more. Raise --limit to see them.")


def _newest(options: Namespace, most: int) -> Iterator[tuple[Workflow, Step, Reason | None]]:
    runs, fleet = light_runs().order_by("-pk"), live_fleet()
    if options.status:
        runs = runs.filter(status__in=options.status)
    if options.name is not None:
        runs = runs.filter(name=options.name)
    older = runs
    while most and (page := list(older[: min(most, _PAGE)])):
        steps = current_steps(page)
        # A run that has no step was deleted a moment ago.
        yield from ((run, steps[run.pk], why_waiting(run, steps[run.pk], fleet)) for run in page if run.pk in steps)
        older, most = runs.filter(pk__lt=page[-1].pk), most - len(page)


def _row(run: Workflow, step: Step, reason: Reason | None) -> tuple[object, ...]:
    place = step.name
    if step.kind in FAN_OUTS:
        place += f" {ended(step):,}/{step.total:,}" + (f" ({step.failed:,} failed)" if step.failed else "")
    note = str(reason or run.error)
    if len(note) > _NOTE_LENGTH:
        note = f"{note[:_NOTE_LENGTH]}..."
    return run.pk, run.name, run.status, place, local_time(run.created_at), note

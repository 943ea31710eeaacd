from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator

from django.db.models import QuerySet

from django_queuety.conf import did_you_mean
from django_queuety.management import arguments
from django_queuety.management.subcommands.base import Subcommand, note_on, read_run, status_of
from django_queuety.management.subcommands.documents import run_document
from django_queuety.management.terminal import Terminal, local_time
from django_queuety.models import Step, Workflow
from django_queuety.reports.pace import ended
from django_queuety.reports.reasons import Reason, why_waiting
from django_queuety.reports.rows import current_steps, light_runs
from django_queuety.reports.steps import FAN_OUTS
from django_queuety.reports.workers import Fleet, live_fleet
from django_queuety.vocabulary import RunStatus, UndoStatus

_PAGE = 500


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
        add("--undo", choices=UndoStatus.values, help="Only runs whose undo_status is this.")
        add("--children", action="store_true", help="List child runs too.")
        add("--parent", type=arguments.run_id, metavar="ID", help="Only the children of this run.")
        add("--limit", type=arguments.count, default=20, metavar="N", help="At most this many (default 20).")

    def run(self, options: Namespace, out: Terminal) -> None:
        matching, fleet = _matching(options), live_fleet()
        roots_only = not options.children and options.parent is None
        found = list(_newest(matching.filter(parent=None) if roots_only else matching, fleet, options.limit + 1))
        shown = found[: options.limit]
        if options.json:
            out.json([run_document(*entry, fleet.now_us) for entry in shown])
        elif not found and roots_only and matching.exists():
            out.note("Only child runs match. Add --children to see them.")
        elif not found:
            is_filtered = options.status or options.name or options.undo or options.parent is not None
            out.note("No runs match." if is_filtered else "There are no runs.")
        else:
            out.table(("ID", "WORKFLOW", "STATUS", "STEP", "CREATED", "NOTE"), (_row(*entry) for entry in shown))
            if len(found) > len(shown):
                out.note("There are more. Raise --limit to see them.")


def _matching(options: Namespace) -> QuerySet[Workflow]:
    runs = light_runs().order_by("-pk")
    if options.status:
        runs = runs.filter(status__in=options.status)
    if options.name is not None:
        runs = runs.filter(name=options.name)
    if options.undo:
        runs = runs.filter(undo_status=options.undo)
    if options.parent is not None:
        runs = runs.filter(parent=read_run(options.parent))
    return runs


def _newest(runs: QuerySet[Workflow], fleet: Fleet, most: int) -> Iterator[tuple[Workflow, Step, Reason | None]]:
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
    name = run.name if run.parent_id is None else f"{run.name} (child of {run.parent_id})"
    return run.pk, name, status_of(run), place, local_time(run.created_at), note_on(run, reason)

import pprint
import time
from argparse import ArgumentParser, Namespace

from django.db import Error

from django_queuety import db
from django_queuety.management import arguments
from django_queuety.management.subcommands.base import Subcommand
from django_queuety.management.subcommands.documents import COUNTS, report_document
from django_queuety.management.terminal import Terminal, local_time
from django_queuety.models import Workflow
from django_queuety.reports import wording
from django_queuety.reports.pace import ended
from django_queuety.reports.runs import RunReport, light_runs, run_report
from django_queuety.reports.steps import StepSummary, is_race

_WATCH_SECONDS = 0.5


class Status(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("id", metavar="ID", type=arguments.run_id, help="The run's id.")
        add("--watch", action="store_true", help="Draw a progress bar until the run ends, then show it.")
        add("--with-state", action="store_true", help="Add the whole state, with every result.")

    def run(self, options: Namespace, out: Terminal) -> None:
        report = _read(options.id)
        while options.watch and report.run.is_live:
            if not options.json:
                _draw(report, out)
            report = _read_again(options, out)
        if options.json:
            out.json(report_document(report) | ({"state": report.run.state} if options.with_state else {}))
            return
        if options.watch:
            _draw(report, out, last=True)
        _show_run(report, out)
        _show_steps(report, out)
        _show_failures(report, out, tracebacks=options.verbosity > 1)
        if options.with_state:
            out.line()
            out.line("State:")
            out.block(pprint.pformat(report.run.state, width=100, compact=True, sort_dicts=False))


def _read(run_id: int) -> RunReport:
    run = light_runs().filter(pk=run_id).first()
    if run is None:
        raise Workflow.DoesNotExist(f"Workflow run {run_id} does not exist.")
    return run_report(run)


def _read_again(options: Namespace, out: Terminal) -> RunReport:
    """After a moment, and for as long as the database is away or locked."""
    silent = options.json
    while True:
        time.sleep(_WATCH_SECONDS)
        try:
            return _read(options.id)
        except Error as error:
            session = db.borrow()
            if session.in_transaction or not (session.is_outage(error) or session.is_contention(error)):
                raise
            session.close()
        if not silent:
            out.note("The database does not answer. Trying again until it does.")
        silent = True


def _draw(report: RunReport, out: Terminal, *, last: bool = False) -> None:
    step, pace = report.current.step, report.current.pace
    notes = [step.name]
    if step.failed:
        notes.append(f"{step.failed:,} failed")
    if pace and pace.left_us is not None:
        notes.append(f"{wording.rate(pace.per_second)}, {wording.duration(pace.left_us)} left")
    if report.reason:
        notes.append(str(report.reason))
    out.progress(ended(step), step.total, " | ".join(notes), last=last)


def _show_run(report: RunReport, out: Terminal) -> None:
    run, retry = report.run, report.retry
    out.line(f"Run {run.pk} ({run.name}) is {run.status}.")
    facts = [
        ("Created", local_time(run.created_at)),
        ("Finished", run.finished_at and local_time(run.finished_at)),
        ("Idempotency key", run.idempotency_key),
        ("Unique key", run.unique_key),
        *(("Limit" if one.reason.progressing else "Waiting", one.reason) for one in report.steps if one.reason),
        ("Error", run.error),
        ("Retry", retry and (retry.obstacle or f"`manage.py queuety retry {run.pk}` {retry.summary}.")),
    ]
    for label, value in facts:
        if value:
            out.line(f"{label}: {value}")


def _show_steps(report: RunReport, out: Terminal) -> None:
    out.line()
    if report.earlier_visits:
        out.line(f"Earlier visits, not shown: {report.earlier_visits:,}")
    out.table(("STEP", "KIND", "STATUS", *map(str.upper, COUNTS), "TIME"), map(_row, report.steps))
    for summary in report.steps:
        if (winner := summary.winner) and winner.item and winner.output:
            found = f"branch {winner.index}, item {winner.item.line}, output {winner.output.line}"
            caveat = "" if is_race(summary.step) else " (only the first success)"
            out.line(f"Winner of {summary.step.name}{caveat}: {found}")


def _row(summary: StepSummary) -> tuple[str, ...]:
    step = summary.step
    kind = f"{step.kind} {summary.plan.kind.variant(step)}".strip()
    counts = (f"{getattr(step, name):,}" for name in COUNTS)
    return step.name, kind, step.status, *counts, wording.duration(summary.elapsed_us)


def _show_failures(report: RunReport, out: Terminal, *, tracebacks: bool) -> None:
    if report.failures:
        out.line()
        out.line("Failures, by cause:")
    for group in report.failures:
        out.line(f"{group.count:,} x {group.error_type} in {group.step.name}" + (group.place and f", at {group.place}"))
        out.block(f"Branch {group.index}: {group.message}")
        if tracebacks:
            out.block(group.traceback)

import pprint
import shlex
import time
from argparse import ArgumentParser, Namespace

from django.db import Error

from django_queuety import db, job_ids
from django_queuety.management import arguments
from django_queuety.management.subcommands.base import Subcommand, note_on, read_run, standing, status_of
from django_queuety.management.subcommands.documents import report_document
from django_queuety.management.terminal import Terminal, local_time
from django_queuety.reports import wording
from django_queuety.reports.approvals import permission_warning, shown_values
from django_queuety.reports.branches import Counts, counts, has_children, is_undo, shown_name
from django_queuety.reports.pace import ended
from django_queuety.reports.runs import RunReport, run_report
from django_queuety.reports.steps import StepSummary, is_race
from django_queuety.reports.waits import unread_events
from django_queuety.vocabulary import StepStatus, Wait

_WATCH_SECONDS = 0.5


class Status(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("id", metavar="ID", type=arguments.run_id, help="The run's id.")
        add("--watch", action="store_true", help="Draw a progress bar until the run and its undos end, then show it.")
        add("--with-state", action="store_true", help="Add the whole state, with every result.")

    def run(self, options: Namespace, out: Terminal) -> None:
        report = _read(options.id)
        while options.watch and report.is_moving:
            if not options.json:
                _draw(report, out)
            report = _read_again(options, out)
        if options.json:
            out.json(report_document(report) | ({"state": report.run.state} if options.with_state else {}))
            return
        if options.watch:
            _draw(report, out, last=True)
        _show_run(report, out)
        _show_decisions(report, out)
        _show_wait(report, out)
        _show_steps(report, out)
        _show_children(report, out)
        _show_failures(report, out, tracebacks=options.verbosity > 1)
        if options.with_state:
            out.line()
            out.line("State:")
            out.block(pprint.pformat(report.run.state, width=100, compact=True, sort_dicts=False))


def _read(run_id: int) -> RunReport:
    return run_report(read_run(run_id))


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
    undoing = (one for one in report.steps if is_undo(one.step) and one.step.status == StepStatus.RUNNING)
    drawn = report.current if report.run.is_live else next(undoing, report.current)
    step, pace = drawn.step, drawn.pace
    notes = [shown_name(step)]
    if step.failed:
        notes.append(f"{step.failed:,} failed")
    if pace and pace.left_us is not None:
        notes.append(f"{wording.rate(pace.per_second)}, {wording.duration(pace.left_us)} left")
    if drawn.reason:
        notes.append(str(drawn.reason))
    out.progress(ended(step), step.total, " | ".join(notes), last=last)


def _show_run(report: RunReport, out: Terminal) -> None:
    run, retry = report.run, report.retry
    out.line(standing(run))
    facts = [
        ("Parent", run.parent_id and f"run {run.parent_id}, {_branch(run.parent_job_id)}"),
        ("Root", run.root_id != run.parent_id and f"run {run.root_id}"),
        ("Created", local_time(run.created_at)),
        ("Finished", run.finished_at and local_time(run.finished_at)),
        ("Idempotency key", run.idempotency_key),
        ("Unique key", run.unique_key),
        *(
            ("Limit" if one.reason.progressing and not one.step.is_parked else "Waiting", one.reason)
            for one in report.steps
            if one.reason
        ),
        ("Error", run.error),
        ("Undo", report.undo and report.undo.sentence),
        ("Retry", retry and (retry.obstacle or f"`manage.py queuety retry {run.pk}` {retry.summary}.")),
    ]
    for label, value in facts:
        if value:
            out.line(f"{label}: {value}")


def _branch(job_id: int | None) -> str:
    return "which has replaced it with a new child" if job_id is None else f"branch {job_ids.index_of(job_id)}"


def _show_decisions(report: RunReport, out: Terminal) -> None:
    for summary in report.steps:
        if decision := summary.decision:
            out.line(f"Decision: {decision.sentence}")
            if decision.comment:
                out.block(decision.comment)


def _show_wait(report: RunReport, out: Terminal) -> None:
    """The events in store, what an approver is shown, and the command that ends the wait."""
    run, wait = report.run, report.wait
    if unread := unread_events(run):
        out.line(f"Unread events: {', '.join(f'{count:,} x {name!r}' for name, count in unread.items())}")
    if wait is None or not wait.is_open:
        return
    if warning := permission_warning(wait.permission):
        out.line(f"Warning: {warning}")
    if wait.prompt:
        out.line("Prompt:")
        out.block(wait.prompt)
    for key, preview in shown_values(run.pk, wait.show):
        out.line(f"Shown, state[{key!r}]{' (only its start)' if preview and preview.cut else ''}:")
        out.block(preview.block if preview else "The state has no such key.")
    if wait.what is Wait.APPROVAL:
        out.line(f"Decide: `manage.py queuety approve {run.pk} --visit {wait.step.visit}`, or the same with `reject`.")
    elif wait.what is Wait.SLEEP:
        out.line(f"Wake: `manage.py queuety wake {run.pk}` ends the sleep now.")
    elif wait.event in unread:
        out.line("Its event has been sent. A worker reads it when the run can go on.")
    elif wait.event:
        command = f"manage.py queuety send-event {run.pk} {shlex.quote(wait.event)}"
        out.line(f"Send: `{command}` ends the wait. Add `--payload JSON` to give it a payload.")


def _show_children(report: RunReport, out: Terminal) -> None:
    for summary in report.steps:
        step, children = summary.step, summary.children
        if children:
            out.line()
            out.line(f"Child runs of {shown_name(step)}:")
            rows = (
                (one.index, one.run.pk, one.run.name, status_of(one.run), one.step.name, note_on(one.run, one.reason))
                for one in children
            )
            out.table(("BRANCH", "ID", "WORKFLOW", "STATUS", "STEP", "NOTE"), rows)
    if any(has_children(one.step) and len(one.children) < one.step.next_index for one in report.steps):
        out.line(f"`manage.py queuety list --parent {report.run.pk}` lists all its child runs.")


def _show_steps(report: RunReport, out: Terminal) -> None:
    out.line()
    if report.earlier_visits:
        out.line(f"Earlier visits, not shown: {report.earlier_visits:,}")
    out.table(("STEP", "KIND", "STATUS", *map(str.upper, Counts._fields), "TIME"), map(_row, report.steps))
    for summary in report.steps:
        if (winner := summary.winner) and winner.item and winner.output:
            found = f"branch {winner.index}, item {winner.item.line}, output {winner.output.line}"
            caveat = "" if is_race(summary.step) else " (only the first success)"
            out.line(f"Winner of {summary.step.name}{caveat}: {found}")


def _row(summary: StepSummary) -> tuple[str, ...]:
    step = summary.step
    kind = f"{step.kind} {summary.plan.kind.variant(step)}".strip()
    numbers = (f"{count:,}" for count in counts(step))
    return step.name, kind, step.status, *numbers, wording.duration(summary.elapsed_us)


def _show_failures(report: RunReport, out: Terminal, *, tracebacks: bool) -> None:
    if report.failures:
        out.line()
        out.line("Failures, by cause:")
    for group in report.failures:
        name = shown_name(group.step)
        place = group.place.removeprefix(f"{name}, ")  # A step is often named after its child workflow.
        out.line(f"{group.count:,} x {group.error_type} in {name}" + (place and f", at {place}"))
        child = f" (run {group.child.pk})" if group.child else ""
        out.block(f"Branch {group.index}{child}: {group.message}")
        if tracebacks:
            out.block(group.traceback)

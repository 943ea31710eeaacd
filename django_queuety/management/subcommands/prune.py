from argparse import ArgumentParser, Namespace

from django.db.models import QuerySet, Sum
from django.template.defaultfilters import pluralize
from django.utils import timezone

from django_queuety import db
from django_queuety.management import arguments
from django_queuety.management.subcommands.base import Subcommand
from django_queuety.management.terminal import Terminal
from django_queuety.models import Step, Workflow
from django_queuety.store.prune import deletable, forget_leftovers, prune
from django_queuety.vocabulary import RunStatus


class Prune(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--older-than", required=True, type=arguments.age, metavar="TIME", help="Since the run ended, such as 30d.")
        add("--include-failed", action="store_true", help="Delete failed runs too, without running their undos.")
        add("--name", help="Delete only runs of the workflow with this name, and their children.")
        add("--dry-run", action="store_true", help="Count what would be deleted, and change nothing.")

    def run(self, options: Namespace, out: Terminal) -> None:
        statuses = [RunStatus.COMPLETED, RunStatus.CANCELLED, *([RunStatus.FAILED] if options.include_failed else [])]
        cutoff = timezone.now() - options.older_than
        old = Workflow.objects.filter(root_id=None, status__in=statuses, finished_at__lte=cutoff)
        if options.name is not None:
            old = old.filter(name=options.name)
        roots = deletable(old)
        root_count, runs, jobs = roots.count(), 0, 0
        for members in (roots, Workflow.objects.filter(root_id__in=roots)):
            runs += members.count()
            jobs += Step.every.filter(workflow__in=members).aggregate(rows=Sum("expanded"))["rows"] or 0
        if options.dry_run:
            kept = max(0, old.count() - root_count)
        else:
            runs, jobs = _delete(old, runs + jobs, out, show=not options.json)
            kept = old.count()

        if options.json:
            out.json({"dry_run": options.dry_run, "runs": runs, "jobs": jobs, "kept": kept})
            return
        say = out.line if options.dry_run else out.note
        say(f"{'Would delete' if options.dry_run else 'Deleted'} {_amount(runs, 'run')} and {_amount(jobs, 'job')}.")
        if kept:
            reasons = "with a job or a signal still to finish, an unfinished or failed undo, or in use by the project"
            say(f"Kept {_amount(kept, 'run')} {reasons}.")


def _delete(old: QuerySet[Workflow], total: int, out: Terminal, *, show: bool) -> tuple[int, int]:
    session, runs, jobs, label = db.borrow(), 0, 0, "runs and jobs deleted"
    for batch in prune(session, old):
        runs, jobs = runs + len(batch.runs), jobs + batch.jobs
        if show:  # The jobs of an interrupted deletion come on top of the total.
            out.progress(runs + jobs, max(total, runs + jobs), label)
    if show and runs + jobs:
        out.progress(runs + jobs, runs + jobs, label, last=True)
    forget_leftovers(session)
    return runs, jobs


def _amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}{pluralize(count)}"

import contextlib
import hashlib
import json
import os
import sys
from argparse import ArgumentParser
from typing import Any

import asgiref
import django
import sqlparse
from django.core.management import BaseCommand, CommandError
from django.db.models import F, Sum
from tqdm import tqdm

from django_queuety.models import Step, Workflow
from sample_site.indexer.management.local_worker import LocalWorker, approve, follow
from sample_site.indexer.reading import web
from sample_site.indexer.workflows import index_site

DEFAULT_SOURCES = [folder for package in (django, asgiref, sqlparse) for folder in package.__path__]
SHOWN_ENTRIES = 3
SHOWN_CHARACTERS = 200


class Command(BaseCommand):
    help = "Index folders or sitemaps with the index_site workflow, approve the run, and print the outcome."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "sources",
            nargs="*",
            default=DEFAULT_SOURCES,
            metavar="SOURCE",
            help="A folder, or the URL of a sitemap. By default, the installed Django, asgiref and sqlparse packages.",
        )
        parser.add_argument("--no-worker", action="store_true", help="Leave the work to workers that already run.")

    def handle(self, *args: Any, sources: list[str], no_worker: bool, **options: Any) -> None:
        sources = list(dict.fromkeys(one if web.is_url(one) else os.path.abspath(one) for one in sources))
        # With the key, a second command for the same sources joins the run that is under way.
        key = hashlib.sha256(json.dumps(sorted(sources)).encode()).hexdigest()
        run = index_site.dispatch({"sources": sources}, unique_key=key)
        self.stdout.write(f"Run {run.pk} indexes {', '.join(map(repr, sources))}")
        try:
            with contextlib.nullcontext() if no_worker else LocalWorker() as worker:
                show_progress(run, worker)
                approve(run, "manage.py index_site", worker)
        except KeyboardInterrupt:
            raise CommandError(f"Interrupted. The same command continues run {run.pk}.", returncode=130) from None
        for child in run.children.order_by("pk"):
            self.report_site(child)
        self.report(run)
        if run.status != "completed":
            raise CommandError(f"Run {run.pk} ended as {run.status}. {run.error}")

    def report_site(self, child: Workflow) -> None:
        self.stdout.write(f"\nChild run {child.pk} ({child.status}): {child.state['item']!r}")
        if "indexed_count" in child.state:
            self.stdout.write(
                "Indexed {indexed_count:,} pages with {word_count:,} words; {broken_count:,} could not be read.".format(
                    **child.state
                )
            )
        if "page_results" in child.state:
            self.stdout.write("The aggregate, state['page_results']:")
            for key, value in child.state["page_results"].items():
                self.stdout.write(f"  {key}: {abridge(value)}")

    def report(self, run: Workflow) -> None:
        self.stdout.write(f"\nStatus: {run.status}")
        if "published_at" in run.state:
            self.stdout.write(f"Approved by {run.state['review']['by']!r}, and published.")
        self.stdout.write("\nTo see this run and its pages in the admin: make admin")


def show_progress(run: Workflow, worker: LocalWorker | None) -> None:
    steps = Step.objects.filter(workflow__parent=run, name="index_pages")
    # A log file keeps every redraw, so it gets few.
    with tqdm(desc="Indexing", unit=" pages", mininterval=0.1 if sys.stderr.isatty() else 5) as bar:
        for _ in follow(run, worker):
            pages = steps.aggregate(known=Sum("total"), ended=Sum(F("succeeded") + F("failed"), default=0))
            bar.total = pages["known"]
            bar.update(pages["ended"] - bar.n)


def abridge(value: object) -> str:
    """JSON, which also keeps a page's control characters away from the terminal."""
    if isinstance(value, list) and value:
        lines = [abridge(entry) for entry in value[:SHOWN_ENTRIES]]
        if len(value) > SHOWN_ENTRIES:
            lines.append(f"... and {len(value) - SHOWN_ENTRIES:,} more")
        return "".join(f"\n    {line}" for line in lines)
    text = json.dumps(value)
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."

import contextlib
import hashlib
import json
import os
import sys
from argparse import ArgumentParser
from typing import Any

from django.core.management import BaseCommand, CommandError
from tqdm import tqdm

from django_queuety.models import Workflow
from sample_site.indexer.management.local_worker import LocalWorker, follow
from sample_site.indexer.reading import folder, web
from sample_site.indexer.workflows import index_site

SHOWN_ENTRIES = 3
SHOWN_CHARACTERS = 200


class Command(BaseCommand):
    help = "Index a folder or a sitemap with the index_site workflow, and print the outcome."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "source",
            nargs="?",
            default=str(folder.DJANGO_PACKAGE),
            help="A folder, or the URL of a sitemap. By default, the installed Django package.",
        )
        parser.add_argument("--no-worker", action="store_true", help="Leave the work to workers that already run.")

    def handle(self, *args: Any, source: str, no_worker: bool, **options: Any) -> None:
        if not web.is_url(source):
            source = os.path.abspath(source)
        # With the key, a second command for the same source joins the run that is under way.
        run = index_site.dispatch({"source": source}, unique_key=hashlib.sha256(os.fsencode(source)).hexdigest())
        self.stdout.write(f"Run {run.pk} indexes {source!r}")
        try:
            with contextlib.nullcontext() if no_worker else LocalWorker() as worker:
                show_progress(run, worker)
        except KeyboardInterrupt:
            raise CommandError(f"Interrupted. The same command continues run {run.pk}.", returncode=130) from None
        self.report(run)
        if run.status != "completed":
            raise CommandError(f"Run {run.pk} ended as {run.status}. {run.error}")

    def report(self, run: Workflow) -> None:
        self.stdout.write(f"\nStatus: {run.status}")
        if "indexed_count" in run.state:
            self.stdout.write(
                "Indexed {indexed_count:,} pages with {word_count:,} words; {broken_count:,} could not be read.".format(
                    **run.state
                )
            )
        if "page_results" in run.state:
            self.stdout.write("\nThe aggregate, state['page_results']:")
            for key, value in run.state["page_results"].items():
                self.stdout.write(f"  {key}: {abridge(value)}")
        self.stdout.write("\nTo see this run and its pages in the admin: make admin")


def show_progress(run: Workflow, worker: LocalWorker | None) -> None:
    # A log file keeps every redraw, so it gets few.
    with tqdm(desc="Indexing", unit=" pages", mininterval=0.1 if sys.stderr.isatty() else 5) as bar:
        for _ in follow(run, worker):
            if step := run.steps.filter(name="index_pages").last():
                bar.total = step.total
                bar.update(step.succeeded + step.failed - bar.n)


def abridge(value: object) -> str:
    """JSON, which also keeps a page's control characters away from the terminal."""
    if isinstance(value, list) and value:
        lines = [abridge(entry) for entry in value[:SHOWN_ENTRIES]]
        if len(value) > SHOWN_ENTRIES:
            lines.append(f"... and {len(value) - SHOWN_ENTRIES:,} more")
        return "".join(f"\n    {line}" for line in lines)
    text = json.dumps(value)
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."

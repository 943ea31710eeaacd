import contextlib
import hashlib
import logging
import secrets
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

from django.contrib.auth.models import User
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.management import BaseCommand, CommandError
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application

from django_queuety import InvalidTransition, cancel_workflow
from django_queuety.models import Workflow
from sample_site.indexer.management.local_worker import LocalWorker, approve, follow
from sample_site.indexer.management.practice_site import PracticeSite
from sample_site.indexer.mirrors import first_mirror, verify_page
from sample_site.indexer.models import Site
from sample_site.indexer.reading import folder
from sample_site.indexer.workflows import index_site
from sample_site.serving import serving

USERNAME = "showcase"
PAGE = "views/templates/default_urlconf.html"


class Command(BaseCommand):
    help = "Serve the admin on loopback, with a worker, a one-off login and runs to look at."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--port", type=int, default=8000, help="0 takes any free port.")

    def handle(self, *args: Any, port: int, **options: Any) -> None:
        practice = PracticeSite()
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
            stack.enter_context(serving(practice))
            web = admin_server(port)
            stack.enter_context(serving(web))
            worker = stack.enter_context(LocalWorker())
            stack.callback(practice.closing.set)
            self.stdout.write("Making runs to look at...")
            runs = stack.enter_context(example_runs(practice, worker))
            password = stack.enter_context(one_off_login())

            self.stdout.write("")
            for description, run in runs.items():
                self.stdout.write(f"  Run {run.pk} ({run.status}): {description}")
            self.stdout.write(f"\n  Admin:    http://127.0.0.1:{web.server_port}/admin/django_queuety/workflow/")
            self.stdout.write(f"  Username: {USERNAME}\n  Password: {password}\n\nCtrl-C stops it, and ends the login.")
            self.stdout.flush()
            while True:
                worker.check()
                time.sleep(1)


def admin_server(port: int) -> ThreadedWSGIServer:
    try:
        server = ThreadedWSGIServer(("127.0.0.1", port), WSGIRequestHandler)
    except (OSError, OverflowError) as error:
        raise CommandError(f"Cannot listen on port {port}: {error}. Try another: make admin PORT=8001") from error
    server.set_app(StaticFilesHandler(get_wsgi_application()))
    logging.getLogger("django.server").setLevel(logging.ERROR)  # A live page's polling would scroll the login away.
    return server


@contextlib.contextmanager
def one_off_login() -> Iterator[str]:
    """Give a superuser a password until the block ends. The user stays, as the admin's history refers to it."""
    password = secrets.token_urlsafe(12)
    user, _ = User.objects.update_or_create(username=USERNAME, defaults={"is_staff": True, "is_superuser": True})
    try:
        user.set_password(password)
        user.save()
        yield password
    finally:
        user.set_unusable_password()
        user.save()


def index(site: PracticeSite, *behaviours: str) -> Workflow:
    return index_site.dispatch({"sources": [site.url(behaviour, "sitemap.txt") for behaviour in behaviours]})


@contextlib.contextmanager
def example_runs(site: PracticeSite, worker: LocalWorker) -> Iterator[dict[str, Workflow]]:
    digest = hashlib.sha256(folder.read(folder.DJANGO_PACKAGE, PAGE).content).hexdigest()
    mirrors = [site.url(name) for name in ("after-4000", "stale", "after-900", "after-1600", "after-2500")]
    racers = [site.url(f"after-{delay}") for delay in (2400, 700, 3500, 1500)]
    indexed = index(site, "ok")
    runs = {
        "a site, indexed and approved": indexed,
        "a race between four mirrors": first_mirror.dispatch({"mirrors": racers, "page": PAGE}),
        "a quorum of two among five mirrors": verify_page.dispatch(
            {"mirrors": mirrors, "page": PAGE, "sha256": digest}
        ),
        "two sites, of which one had an outage. It is back: press Retry workflow": index(site, "news", "outage"),
        "three sites, which wait for your approval": index(site, "blog", "docs", "shop"),
    }
    try:
        for run in runs.values():
            for _ in follow(run, worker):
                pass
        approve(indexed, USERNAME, worker)
        site.outage = False
        runs["a slow site, which takes about ten minutes"] = index(site, "after-4000")
        yield runs
    finally:
        # Their site goes with this command, so nothing could finish them later.
        for run in runs.values():
            with contextlib.suppress(InvalidTransition, Workflow.DoesNotExist):
                cancel_workflow(run.pk)
        Site.objects.filter(source__startswith=site.origin).delete()

"""Every page of the admin, over full tables and very wide runs."""

import html
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urljoin

from django.contrib.auth.models import User
from django.test import Client
from django.urls import reverse

from benchmarks.measure import check, wait_until
from benchmarks.site import flows
from benchmarks.wide import handlers, history
from benchmarks.wide.probes import MILLION, cost, warm_workers
from benchmarks.wide.registry import Figure, Figures, Size, scenario
from django_queuety import pause_workflow
from django_queuety.models import Job, Worker, Workflow

LIMITS = {"ms": 200.0, "KB": 300.0}
PREFIX = "/admin/django_queuety/"


def _url(model: str, view: str, *arguments: object) -> str:
    return reverse(f"admin:django_queuety_{model}_{view}", args=arguments)


def _shape(url: str) -> str:
    return re.sub(r"-?\d+", "N", url)


class Browser:
    def __init__(self) -> None:
        self.client = Client()
        self.client.force_login(User.objects.create_superuser("operator"))

    def visit(self, url: str, label: str = "") -> tuple[Figure, Any]:
        values, response = cost(lambda: self.client.get(url), 3)
        check(f"The status of {url}", response.status_code, 200)
        values["KB"] = len(response.content) / 1000
        return Figure(f"{label} {url.removeprefix(PREFIX)}".strip(), values, LIMITS), response

    def changelist(self, model: str, searches: list[object]) -> Figures:
        """The list, each choice of each of its filters, each sortable column, its last page and some searches."""
        url = _url(model, "changelist")
        figure, response = self.visit(url)
        yield figure
        listing = response.context_data["cl"]
        filters = [choice["query_string"] for spec in listing.filter_specs for choice in spec.choices(listing)]
        sorts = re.findall(r'href="(\?o=[-\d.]+)"', response.content.decode())
        queries = [*filters, *sorts, f"?p={listing.paginator.num_pages}", *(f"?q={text}" for text in searches)]
        for query in dict.fromkeys(queries):
            if query != "?":
                yield self.visit(url + query)[0]

    def explore(self, label: str, url: str) -> Figures:
        """A page, and one of each kind of page that it links to or polls."""
        figure, response = self.visit(url, label)
        yield figure
        for link in {_shape(link): link for link in _links(url, response.content.decode())}.values():
            yield self.visit(link, label)[0]


def _links(url: str, page: str) -> Iterator[str]:
    for target in re.findall(r'(?:href|data-[\w-]*url)="([^"#]+)', page):
        link = urljoin(url, html.unescape(target))
        if link.startswith(PREFIX) and link != url and re.search(r"\d", link):
            yield link


@scenario("Each admin page's time, queries and size, over 100,000 runs and more than a million jobs")
def admin(size: Size) -> Figures:
    history.fill(size(100_000))
    browser = Browser()
    with warm_workers():
        runs = {
            "small run:": Workflow.objects.earliest("id"),
            "wide run:": flows.complete(flows.fan_out(stream_results=True), size(MILLION)),
            "failed run:": flows.finish(flows.start(handlers.FRAGILE, size(200_000, least=200), every=200), "failed"),
            "paused run:": (paused := flows.start(handlers.SLEEPY, size(MILLION, least=10_000), sleep=0.05)),
        }
        wait_until("it is under way", paused.steps.filter(name="fan", succeeded__gt=0).exists)
        pause_workflow(paused)
        history.vacuum()
        yield from browser.changelist("workflow", [paused.pk, "fragile", "nowhere"])
        yield from browser.changelist("step", ["fan", "nowhere"])
        yield from browser.changelist("job", ["7", "nowhere"])
        yield from browser.changelist("worker", [])
        yield browser.visit(_url("worker", "change", Worker.objects.latest("started_us").pk))[0]
        for label, run in runs.items():
            step = run.steps.get(name="fan")
            yield from browser.explore(label, _url("workflow", "change", run.pk))
            yield browser.visit(_url("step", "change", step.pk), label)[0]
            yield browser.visit(_url("job", "change", step.job_ids[0]), label)[0]
            # The plan step's job, whose output is the whole list of items.
            yield browser.visit(_url("job", "change", run.steps.get(name="plan").job_ids[0]), f"{label} plan")[0]
            for search in (step.total - 1, "nowhere"):
                yield browser.visit(f"{_url('job', 'changelist')}?step={step.pk}&q={search}", label)[0]
        yield browser.visit(_url("job", "change", Job.objects.filter(cause__isnull=False).latest("id").pk), "failed:")[
            0
        ]
    wide = runs["wide run:"]
    jobs = Job.objects.filter(pk__range=wide.steps.get(name="fan").job_ids)
    values, _ = cost(lambda: browser.client.post(_url("workflow", "delete", wide.pk), {"post": "yes"}))
    check("The run is left", Workflow.objects.filter(pk=wide.pk).exists(), False)
    yield Figure("wide run: deleting it", values | {"jobs left for a worker to sweep": jobs.count()})

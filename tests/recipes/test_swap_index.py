import threading
from contextlib import suppress
from itertools import count, product

import pytest
from django.db import connections

from django_queuety import InvalidTransition, cancel_workflow, retry_workflow
from django_queuety.testing import drain
from tests.support import wait_until
from tests.support.waiting import PATIENCE

PAGE = "docs/recipes/swap-index.md"
ARTICLES = 150  # Two uploads.


class Search:
    """Like real servers, it makes an index that an upload names, and deletes an index that is live."""

    def __init__(self):
        self.indexes, self.live = {"old": set(range(ARTICLES))}, "old"
        self.sizes_served = set()  # Of the live index, after each request.
        self.fault = None
        self.delayed_swaps = []
        self.on_request = lambda request: None

    def __call__(self, request, body):
        self.on_request(request)
        status = 200
        match request.command, *request.path.split("/")[1:]:
            case "PUT", "indexes", name:
                self.indexes.setdefault(name, set())
            case "DELETE", "indexes", name:
                self.indexes.pop(name, None)
            case "POST", "indexes", name, "documents" if self.fault == "upload refused" and len(body) < 100:
                status = 422
            case "POST", "indexes", name, "documents":
                self.indexes.setdefault(name, set()).update(document["id"] for document in body)
            case "PUT", "aliases", _ if self.fault == "swap delayed":
                self.delayed_swaps.append(body["index"])
                status = 408
            case "PUT", "aliases", _:
                self.live = body["index"]
                status = 408 if self.fault == "swap unanswered" else 200
        self.serve()
        return status, {}, {}

    def serve(self):
        self.sizes_served.add(len(self.indexes.get(self.live, ())))

    def catch_up(self):
        while self.delayed_swaps:
            self.live = self.delayed_swaps.pop()
            self.serve()

    def partial_indexes(self):
        return [name for name, ids in self.indexes.items() if len(ids) < ARTICLES]


@pytest.fixture
def search():
    return Search()


@pytest.fixture
def recipe(install, serve, search, monkeypatch):
    url = serve(search)
    recipe = install(SEARCH_URL=url)
    monkeypatch.setattr(recipe.workflows.client, "base_url", url)  # An earlier test may have imported the module.
    articles = recipe.models.Article.objects
    articles.bulk_create(articles.model(title=n) for n in range(ARTICLES))
    return recipe


def press(button, run):
    with suppress(InvalidTransition):
        button(run.pk)


def press_during_request(search, number, button, run):
    numbers = count()

    def on_request(request):
        if next(numbers) == number:
            press(button, run)
            connections.close_all()

    search.on_request = on_request


@pytest.mark.parametrize("fault", [None, "upload refused", "swap unanswered", "swap delayed"])
def test_no_button_at_any_moment_publishes_a_partial_index_or_drops_the_live_one(recipe, search, fault):
    buttons, endings = (retry_workflow, cancel_workflow), set()
    # The requests are the creation, two uploads and the swap. There is no fifth, so then the run is left to end.
    for moment, first, *later in product(range(5), buttons, buttons, buttons):
        search.fault, run = fault, recipe.workflows.start_rebuild()
        press_during_request(search, moment, first, run)
        drain()
        search.fault, search.on_request = None, lambda request: None
        for button in later:
            press(button, run)
            drain()
        search.catch_up()

        case = (moment, first.__name__, *(button.__name__ for button in later))
        assert search.sizes_served == {ARTICLES} and not search.partial_indexes(), case
        assert (run.wait(0).status, run.undo_status) in [("completed", None), ("cancelled", "done")], case
        assert run.status == "cancelled" or search.live == f"articles-{run.pk}", case
        endings.add((run.status, search.live == f"articles-{run.pk}"))
    assert endings >= {("completed", True), ("cancelled", False)}
    assert ("cancelled", True) in endings or fault == "upload refused"


def test_a_failed_rebuild_cannot_come_back_after_a_newer_one(recipe, search):
    search.fault, failed = "upload refused", recipe.workflows.start_rebuild()
    assert recipe.workflows.start_rebuild() == failed
    drain()
    assert failed.wait(0).status == "failed" and search.live == "old"
    search.fault, newer = None, recipe.workflows.start_rebuild()
    drain()
    with pytest.raises(InvalidTransition):
        retry_workflow(failed)
    assert search.live == f"articles-{newer.pk}" and search.indexes.keys() == {"old", search.live}


def test_under_a_worker_the_index_is_dropped_only_after_the_last_upload(recipe, search):
    uploading, go_on, commands = threading.Event(), threading.Event(), []

    def hold_uploads(request):
        if request.command == "POST":
            uploading.set()
            go_on.wait(PATIENCE)
        commands.append(request.command)

    search.on_request, run = hold_uploads, recipe.workflows.start_rebuild()
    recipe.worker()
    assert uploading.wait(PATIENCE)
    cancel_workflow(run)
    press(retry_workflow, run)
    follower = recipe.workflows.start_rebuild()
    wait_until(lambda: follower.current_step.waits_for == "key")
    go_on.set()
    assert follower.wait(PATIENCE).status == "completed" and run.wait(0).undo_status == "done"
    assert commands[commands.index("DELETE") :] == ["DELETE", "PUT", "POST", "POST", "PUT"]
    assert search.indexes.keys() == {"old", f"articles-{follower.pk}"} and search.sizes_served == {ARTICLES}

import threading
import time

from django.core.management import call_command

from django_queuety import workflow
from tests.behaviour.common import nothing
from tests.support import wait_until
from tests.support.waiting import PATIENCE

PAGE = "docs/recipes/reindex.md"
ROWS = 80


def test_every_row_is_tried_and_a_retry_sends_only_the_failures(install, serve):
    calls, indexed, small_run_done = [], [], threading.Event()

    def answer(request, body):
        name = body["name"]
        calls.append((name, time.monotonic()))
        if name == "10" and [called for called, _ in calls].count(name) == 1:
            return 429, None, {"Retry-After": "1"}
        if name == "0":
            small_run_done.wait(PATIENCE)
        if name == "":
            return 422, "no name", {}
        indexed.append(name)
        return 200, None, {}

    recipe = install(SEARCH_URL=serve(answer))
    products = recipe.models.Product.objects
    products.bulk_create(products.model(name="" if n in (5, 50) else n) for n in range(ROWS))
    recipe.worker()
    started = time.monotonic()
    run = recipe.workflows.start_reindex()
    wait_until(lambda: calls)
    assert workflow("small").then(nothing).dispatch().wait(PATIENCE).status == "completed"
    assert recipe.workflows.start_reindex() == run and len(calls) < ROWS
    small_run_done.set()

    aggregate = run.wait(PATIENCE).state["products"]
    assert (run.status, aggregate["succeeded"], len(calls)) == ("failed", ROWS - 2, ROWS + 1)
    assert [entry["error_message"] for entry in aggregate["failures"]] == ['422: "no name"'] * 2
    # A slow machine only makes calls later, so these bounds hold on any.
    assert all(moment - started >= (number - 1) / 50 for number, (_, moment) in enumerate(calls))
    refused, accepted = (moment for name, moment in calls if name == "10")
    assert accepted - refused >= 0.99

    products.filter(name="").update(name="mended")
    call_command("queuety", "retry", run.pk)
    assert run.wait(PATIENCE).state["sent"] == ROWS == len(indexed)
    assert [name for name, _ in calls[ROWS + 1 :]] == ["mended"] * 2

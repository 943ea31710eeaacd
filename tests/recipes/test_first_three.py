import threading

import pytest
from asgiref.sync import async_to_sync

from django_queuety.models import Workflow
from tests.support import wait_until
from tests.support.waiting import PATIENCE

PAGE = "docs/recipes/first-three.md"
PRICES = {"/a": 30, "/c": 10, "/e": 20}


@pytest.fixture
def get(async_client, settings):
    settings.ALLOWED_HOSTS = ["testserver"]
    return lambda product: async_to_sync(async_client.get)(f"/quote/{product}/")


def test_the_view_answers_from_three_and_the_losers_hang_up(install, serve, get):
    all_asked, hung_up = threading.Barrier(5), []

    def answer(request, body):
        provider, _, query = request.path.partition("?")
        all_asked.wait(PATIENCE)
        if query == "product=unknown":
            return 404, None, {}
        if provider in PRICES:
            return 200, {"price": PRICES[provider]}, {}
        if request.rfile.read(1) == b"":
            hung_up.append(provider)
        return None

    url = serve(answer)
    providers = [f"{url}/{name}" for name in "abcde"]
    install(ROOT_URLCONF="quotes.urls", QUOTE_PROVIDERS=providers, QUOTE_WAIT=PATIENCE).worker()
    assert get("tea").json() == {"provider": f"{url}/c", "price": 10}
    wait_until(lambda: sorted(hung_up) == ["/b", "/d"])
    jobs = Workflow.objects.get().steps.get().jobs.all()
    assert [job.status for job in jobs] == ["succeeded", "superseded"] * 2 + ["succeeded"]
    assert get("unknown").status_code == 502


def test_with_no_worker_the_view_gives_up_and_cancels_its_run(install, get):
    install(ROOT_URLCONF="quotes.urls", QUOTE_PROVIDERS=["unused"] * 5, QUOTE_WAIT=0.05)
    assert (get("tea").status_code, Workflow.objects.get().status) == (504, "cancelled")

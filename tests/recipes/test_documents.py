from collections import Counter

import pytest

from django_queuety import approve_workflow, reject_workflow, retry_workflow
from django_queuety.models import Workflow
from django_queuety.testing import drain
from tests.support import wait_until
from tests.support.waiting import PATIENCE

PAGE = "docs/recipes/documents.md"
TEXTS = ["one\n\ntwo", "three\n\nfour\n\nfive"]


class Model:
    def __init__(self):
        self.embedded, self.refused = Counter(), set()

    def __call__(self, request, body):
        if request.path == "/summarise":
            return 200, body["text"].split()[0].upper(), {}
        if body["text"] in self.refused:
            return 500, None, {}
        self.embedded[body["text"]] += 1
        return 200, [len(body["text"])], {}


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def recipe(install, serve, model):
    recipe = install(MODEL_URL=serve(model))
    for text in TEXTS:
        recipe.models.Document.objects.create(text=text)
    return recipe


def summaries(recipe):
    return list(recipe.models.Document.objects.order_by("pk").values_list("summary", flat=True))


def test_under_a_worker_a_rejection_removes_the_chunks_and_an_approval_publishes(recipe):
    chunks = recipe.models.Chunk.objects

    def start_and_wait_for_review():
        run = recipe.workflows.start_ingest()
        wait_until(lambda: run.steps.filter(name="review").exists())
        assert chunks.count() == 5 and summaries(recipe) == ["", ""]
        return run

    recipe.worker()
    rejected = reject_workflow(start_and_wait_for_review(), by="ada")
    wait_until(lambda: Workflow.objects.get(pk=rejected.pk).undo_status == "done")
    assert rejected.status == "cancelled" and not chunks.exists()

    run = approve_workflow(start_and_wait_for_review(), by="ada").wait(PATIENCE)
    assert (run.status, run.state["review"]["by"], summaries(recipe)) == ("completed", "ada", ["ONE", "THREE"])
    assert chunks.get(text="three").vector == [5]


def test_a_retry_embeds_only_what_failed_and_asks_again_after_a_timeout(recipe, model, time_out):
    model.refused, run = {"four"}, recipe.workflows.start_ingest()
    drain()
    assert run.wait(0).status == "failed" and model.embedded.total() == 4
    model.refused = set()
    retry_workflow(run)
    time_out()
    assert "WaitTimeout" in run.wait(0).error and summaries(recipe) == ["", ""]
    approve_workflow(retry_workflow(run))
    drain()
    assert summaries(recipe) == ["ONE", "THREE"] and list(model.embedded.values()) == [1] * 5

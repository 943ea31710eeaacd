"""The spec's own example, through `drain` and through a real worker."""

import asyncio

import pytest

from django_queuety import ForEachMode, PermanentError, retry_workflow, workflow
from django_queuety.testing import drain
from tests.support.invariants import invariants  # noqa: F401
from tests.support.probe import Probe


def plan(state):
    return {"pages": [{"url": f"/page/{n}"} for n in range(state["count"])]}


class IndexPage:
    def config(self):
        return {"max_attempts": 2, "backoff": [0]}

    def handle_item(self, state, item, index):
        if index == state.get("broken") and not Probe.current().is_open("fixed"):
            raise PermanentError("no title")
        return {"url": item["url"]}


async def index_page_async(state, item, index):
    await asyncio.sleep(0)
    return item


def summarise(state, for_each):
    return {"indexed": len(for_each["results"])}


def publish(state):
    return {"published": state["indexed"]}


def site(handler=IndexPage, **options):
    return (
        workflow("site")
        .then(plan)
        .for_each("pages", handler, "found", reducer_class=summarise, **options)
        .then(publish)
    )


@pytest.fixture(params=["drain", "worker"])
def finish(request, transactional_db, probe):
    if request.param == "worker":
        request.getfixturevalue("worker")()
    return lambda run: (request.param == "drain" and drain(), run.wait(30))[1]


def test_every_mode_and_width_completes(finish, signal_log):
    for handler in (IndexPage, index_page_async):
        for count in (0, 3, 3000):
            run = finish(site(handler).dispatch({"count": count}))
            assert (run.status, run.error, run.state["published"]) == ("completed", "", count)
            assert [entry["output"] for entry in run.state["found"]["results"]] == run.state["pages"]
        run = finish(site(handler, mode=ForEachMode.QUORUM, quorum=2).dispatch({"count": 50}))
        assert run.state["published"] == 2
        assert run.steps.all()[1].jobs.filter(status="superseded").count() == 48


def test_a_failed_run_is_retried(finish, probe):
    run = finish(site(fail_fast=False).dispatch({"count": 5, "broken": 3}))
    assert run.error == "Step 'index_page' failed: 1 of 5 branches failed. Branch 3: PermanentError: no title"
    assert (run.state["found"]["succeeded"], run.state["found"]["settled"]) == (4, False)
    probe.open("fixed")
    retry_workflow(run)
    assert finish(run).state["published"] == 5


def test_atomic_branches_complete(finish):
    assert finish(site(atomic=True).dispatch({"count": 40})).state["published"] == 40
    assert finish(site(atomic=True, mode="first_success").dispatch({"count": 40})).state["published"] == 1

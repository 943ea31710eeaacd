"""The one sentence that says why a run is waiting."""

import pytest

from django_queuety import pause_workflow, retry_workflow, workflow
from django_queuety.models import Workflow
from django_queuety.reports.runs import run_report
from tests.admin import flows
from tests.admin.pages import page_of, text
from tests.support.probe import Probe
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


def reason(run):
    return run_report(Workflow.objects.get(pk=run.pk)).reason


def settled_reason(run, code):
    return wait_until(
        lambda: (found := reason(run)) and found.code == code and str(found), message=lambda: f"{code}: {reason(run)}"
    )


def block(state, error=None):
    Probe.current().note("blocked")
    Probe.current().block()


def test_reasons_that_need_no_worker(failed_run):
    flow, state = flows.fan_out(queue="rare"), {"items": [1]}
    assert reason(failed_run) is None
    assert str(reason(flow.dispatch(state))) == "No worker is serving the queue “rare”."
    assert reason(pause_workflow(flow.dispatch(state))).code == "paused"
    delayed = reason(flow.dispatch(state, delay=5430))
    assert delayed.code == "delayed" and str(delayed).endswith("(in 1 h 30 min).")


def test_each_limit_is_named(worker, probe, admin_client):
    state = {"items": [1, 2, 3, 4]}
    elsewhere = flows.fan_out(queue="rare").dispatch(state)
    backing_off = flows.fan_out(flows.quote, backoff=[3600]).dispatch(state)
    capped = flows.fan_out(flows.hold, concurrency=2).dispatch(state)
    paced = flows.fan_out(rate_limit="1/h", rate_key="api").dispatch(state)
    held = flows.fan_out(flows.put_off, rate_key="shy", concurrency=1).dispatch(state)
    unhindered = flows.fan_out(flows.hold).dispatch(state)
    worker("--queues", "default")

    assert settled_reason(elsewhere, "no_worker")
    assert "concurrency=2" in settled_reason(capped, "concurrency")
    calm, stuck = (admin_client.get(page_of(run)) for run in (capped, elsewhere))
    assert "concurrency=2" in text(calm) and "Why is it waiting?" not in text(calm)
    assert b'id="q-reason" class="q-banner q-pending"' in calm.content and "Why is it waiting?" in text(stuck)
    assert "rate_limit=1/h on “api”" in settled_reason(paced, "rate_limit")
    assert "“shy” on hold until" in settled_reason(held, "rate_key")
    flows.wait_for(backing_off, next_index=4, running=0)
    assert str(reason(backing_off)).startswith("4 jobs are backing off, the first until ")
    assert "waits for another attempt: ValueError" in text(admin_client.get(page_of(backing_off)))
    flows.wait_for(unhindered, running=3)
    assert reason(unhindered) is None


def test_a_cleanup_and_a_full_worker_are_named(worker, probe):
    run = flows.fan_out(flows.quote, max_attempts=1).on_failure(block).dispatch({"items": [1]})
    worker("--threads", 1)
    probe.wait_for("blocked")
    assert reason(retry_workflow(run)).code == "cleanup"
    assert "busy with other jobs" in settled_reason(workflow("behind").then(flows.publish).dispatch(), "busy")


def test_a_handler_that_no_worker_can_import_is_named(worker, monkeypatch):
    def newer(state):
        pass

    newer.__module__, newer.__qualname__ = flows.__name__, "newer"
    monkeypatch.setattr(flows, "newer", newer, raising=False)
    run = workflow("deploying").then(newer).dispatch()
    worker()
    assert "import tests.admin.flows.newer" in settled_reason(run, "unimportable")

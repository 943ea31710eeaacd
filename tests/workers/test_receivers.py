"""Signals, as real workers deliver them."""

import pytest

from django_queuety import cancel_workflow
from django_queuety.models import Step, Workflow
from tests.support import Probe, wait_until
from tests.workers import acts
from tests.workers.project import project
from tests.workers.scenes import QUICK, completed, fan_out, several


def reading(workflow, **kwargs):
    fresh = Workflow.objects.get(pk=workflow.pk)
    Probe.current().note("read", run=workflow.pk, status=fresh.status, succeeded=workflow.state["out"]["succeeded"])


async def reading_async(workflow, **kwargs):
    Probe.current().note("read async", runs=await Workflow.objects.acount(), total=workflow.state["out"]["total"])


def slow(workflow, **kwargs):
    Probe.current().note("slow", run=workflow.pk)
    acts.gate()
    Probe.current().note("slow ended", run=workflow.pk)


def raising(**kwargs):
    raise RuntimeError("broken\nFORGED line")


def exiting(**kwargs):
    acts.soft_exit()


def dying(**kwargs):
    acts.sigkill()


def wait_until_delivered():
    wait_until(lambda: not Step.every.filter(status="running").exists(), 60)


def test_each_signal_fires_once_in_a_worker_of_any_queue(worker, signal_log):
    cancelled = cancel_workflow(fan_out(["ok"]))
    several(worker, 2, "--queues", "other")
    good, bad = fan_out(["ok"] * 20, queue="other"), fan_out(["fail"] * 5, queue="other")
    wait_until_delivered()
    assert sorted(signal_log.values_list("workflow_id", "signal", "status", "step")) == [
        (cancelled.pk, "workflow_cancelled", "cancelled", ""),
        (good.pk, "for_each_settled", "completed", "fan"),
        (good.pk, "workflow_completed", "completed", ""),
        (bad.pk, "workflow_failed", "failed", ""),
    ]


def test_a_receiver_that_raises_is_logged_and_harms_nothing(worker, probe):
    command = worker(settings=project(raising, exiting, reading, reading_async))
    run = fan_out(["ok"] * 2)
    wait_until_delivered()
    completed(run)
    assert [(event["status"], event["succeeded"]) for event in probe.events("read")] == [("completed", 2)]
    assert probe.count("read async", runs=1, total=2) == 1
    assert command.log.count("RuntimeError: broken") == command.log.count("SystemExit: 3") == 1
    assert "\nFORGED" not in command.log


def test_a_slow_receiver_holds_up_no_run_and_no_other_receiver(worker, probe):
    worker("--threads", 1, settings=project(slow, reading))
    completed(fan_out(["ok"]))
    probe.wait_for("read")
    for _ in range(5):
        completed(fan_out(["ok"]))
    probe.wait_for("read", 6)  # More deliveries than it has threads for.
    assert not probe.count("slow ended")
    probe.open()
    wait_until_delivered()
    assert probe.count("slow ended") == probe.count("read") == 6


def test_a_receiver_that_kills_its_process_harms_no_job_and_no_other_receiver(worker, probe):
    command = worker("--processes", 2, settings=project(dying, reading))
    neighbour, run = fan_out(["gate"]), fan_out(["ok"])
    command.wait_for_log("was killed by SIGKILL with", 3)
    probe.wait_for("read", run=run.pk, status="completed")
    probe.open()
    completed(neighbour)


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_delivery_that_was_cut_short_is_made_again(worker, probe, how):
    first = worker("--grace", 0, settings=project(slow), queuety=QUICK)
    run = fan_out(["ok"])
    probe.wait_for("slow")
    getattr(first, how)()
    probe.open()
    worker(settings=project(slow), queuety=QUICK)
    wait_until_delivered()
    assert [event["run"] for event in probe.events("slow ended")] == [run.pk]

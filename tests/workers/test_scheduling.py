"""Which job a worker takes next, and what it costs to wait for one."""

import time
from collections import Counter

from django_queuety import cancel_workflow, pause_workflow, workflow
from tests.support import wait_until
from tests.workers import acts
from tests.workers.scenes import (
    PATIENCE,
    QUICK,
    another_run_completes,
    busy_share,
    completed,
    fan_out,
    outputs,
    step_of,
    wait_for_heartbeats,
)


def test_higher_priority_runs_first(worker, probe):
    runs = {priority: fan_out(["nap"] * 2, priority=priority) for priority in (0, -100, 100, 5)}
    assert worker("--threads", 1, "--burst", ready=False).wait() == 0
    order = [event["run"] for event in probe.events("start")]
    assert order == [runs[priority].pk for priority in (100, 100, 5, 5, 0, 0, -100, -100)]


def test_runs_of_equal_priority_take_turns(worker, probe):
    runs = [fan_out(["nap"] * 4) for _ in range(3)]
    assert worker("--threads", 1, "--burst", ready=False).wait() == 0
    assert Counter(event["run"] for event in probe.events("start")[:6]) == {run.pk: 2 for run in runs}


def brief(state, item, index):
    time.sleep(0.02)


def test_a_small_run_does_not_wait_for_a_wide_one(worker):
    worker("--threads", 4)
    wide = fan_out([0] * 100_000, brief)
    wait_until(lambda: step_of(wide).succeeded > 100)
    for _ in range(3):
        another_run_completes()
    assert step_of(wide).succeeded < 10_000
    cancel_workflow(wide)


def test_slow_jobs_are_left_for_other_workers(worker, probe):
    first = worker("--threads", 2)
    completed(fan_out(["ok"] * 300))  # So the worker believes that this handler is quick, and claims ahead.
    run = fan_out(["gate"] * 4)
    probe.wait_for("start", 2, run=run.pk)
    second = worker("--threads", 2)
    probe.wait_for("start", 4, run=run.pk)
    probe.open()
    assert Counter(outputs(run)) == {first.pid: 2, second.pid: 2}


def test_a_process_whose_handler_holds_the_gil_is_passed_over(worker, probe):
    command = worker("--processes", 2, "--threads", 2, queuety=QUICK)
    fan_out(["freeze"])
    probe.wait_for("frozen")
    wait_for_heartbeats(command, 1.25)
    run = fan_out(["gate"] * 6)
    probe.wait_for("start", 2, run=run.pk)
    probe.open()
    assert completed(run)["succeeded"] == 6


def where(state):
    return {"workers": [*state.get("workers", []), acts.ok()]}


def test_a_run_moves_between_queues(worker):
    first, second = (worker("--queues", name) for name in "ab")
    run = workflow("moving").then(where, queue="a").then(where, queue="b").then(where, queue="a").dispatch()
    assert run.wait(PATIENCE).state["workers"] == [first.pid, second.pid, first.pid]


def test_a_worker_with_nothing_to_start_does_not_spin(worker, probe):
    command = worker("--threads", 1, "--queues", "default", queuety=QUICK)
    pause_workflow(fan_out(["ok"], delay=0.1))
    fan_out(["ok"], delay=3600)
    fan_out(["ok"], queue="elsewhere")
    fan_out([1, 2], acts.echo, rate_limit="1/h")
    fan_out(["hang"] * 3, acts.async_branch, concurrency=1)
    probe.wait_for("start", item="hang")
    assert busy_share(command, lambda: wait_for_heartbeats(command, 2)) < 0.25

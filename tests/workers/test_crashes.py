"""Workers and processes that die or freeze."""

import os
import signal
from collections import Counter

import pytest
from django.db import transaction

from django_queuety import cancel_workflow
from django_queuety.models import Worker
from tests.support import wait_until
from tests.workers import acts
from tests.workers.scenes import (
    QUICK,
    WORKER_TIMEOUT,
    another_run_completes,
    attempts_spent,
    completed,
    failures,
    fan_out,
    outputs,
    starts,
    step_of,
    subprocesses,
    wait_for_heartbeats,
    wait_for_step,
    wait_until_gone,
)

WIDE = 100_000


def test_another_worker_finishes_the_run_of_a_killed_one(worker, probe, signal_log):
    first = worker(queuety=QUICK)
    run = fan_out(["ok", "gate", "gate"])
    probe.wait_for("start", 3)
    wait_for_step(run, succeeded=1)
    first.signal(signal.SIGKILL)
    wait_until(lambda: not first.children())
    probe.open()
    second = worker(queuety=QUICK)
    assert outputs(run) == [first.pid, second.pid, second.pid]
    assert (starts(probe, run), attempts_spent(run)) == ({0: 1, 1: 2, 2: 2}, {})
    wait_until(signal_log.filter(signal="workflow_completed").exists)
    assert [row.pid for row in Worker.objects.all()] == [second.pid]


@pytest.mark.parametrize("how", ["signal", "signal_group"])
def test_a_child_that_holds_the_gil_does_not_outlive_its_parent(worker, probe, how):
    command = worker()
    fan_out(["spawn freeze"])
    [frozen] = probe.wait_for("frozen")
    getattr(command, how)(signal.SIGKILL)
    wait_until_gone([frozen["pid"], *subprocesses(probe)])
    wait_until(lambda: not command.children())


def test_a_killed_child_is_replaced_without_waiting_for_the_worker_timeout(worker, probe):
    worker(queuety={"WORKER_TIMEOUT": 600})
    run = fan_out(["gate"] * 3)
    os.kill(probe.wait_for("start", 3)[0]["pid"], signal.SIGKILL)
    probe.wait_for("start", 6)
    probe.open()
    completed(run)
    assert attempts_spent(run) == {}


@pytest.mark.parametrize("max_attempts", [1, 2])
def test_a_branch_that_kills_its_process_fails_alone(worker, probe, max_attempts):
    worker("--processes", 2)
    items = ["nap"] * 20
    items[3], items[7], items[11] = "sigkill", "hard_exit", "soft_exit"
    run = fan_out(items, max_attempts=max_attempts, fail_fast=False)
    assert failures(run) == {3: "WorkerLost", 7: "WorkerLost", 11: "SystemExit"}
    assert run.state["out"]["succeeded"] == 17
    assert attempts_spent(run) == dict.fromkeys([3, 7, 11], max_attempts)
    assert max(starts(probe, run)[index] for index in (3, 7)) <= max_attempts + 2
    assert [entry["error_message"] for entry in run.state["out"]["failures"][:2]] == [
        "Its process was killed by SIGKILL.",
        "Its process exited with status 3.",
    ]
    another_run_completes()


def test_a_long_branch_starts_once_whether_it_sleeps_spins_or_holds_the_gil(worker, probe):
    first = worker(queuety=QUICK)
    run = fan_out(["gate", "spin", "own_gate freeze_a_while"])
    probe.wait_for("start", 3)
    worker(queuety=QUICK)
    probe.open(2)
    probe.wait_for("frozen")
    wait_for_heartbeats(first, 5 * WORKER_TIMEOUT)
    probe.open()
    completed(run)
    assert starts(probe, run) == Counter(range(3))


def test_a_stopped_workers_late_result_is_refused_and_it_works_on(worker, probe):
    first = worker("--queues", "default,own", queuety=QUICK)
    run = fan_out(["worker_gate"])
    probe.wait_for("start")
    stop_outside_a_write(first)
    second = worker("--queues", "default", queuety=QUICK)
    probe.wait_for("start", 2)
    probe.open(first.pid)
    first.thaw()
    probe.wait_for("end")
    another_run_completes(queue="own")
    assert step_of(run).succeeded == 0
    probe.open(second.pid)
    assert outputs(run) == [second.pid]
    wait_until(lambda: Worker.objects.count() == 2)


def stop_outside_a_write(command):
    """On SQLite a process that is stopped in a transaction keeps the only lock, and nothing can take it away."""
    with transaction.atomic():
        command.freeze()


def wide_branch(state, item, index):
    if 5_000 <= index < 5_100:
        acts.note("start")
        acts.gate()
    return item


def test_a_kill_in_a_wide_fan_out_leaves_each_index_once(worker, probe):
    first = worker(queuety=QUICK)
    run = fan_out(list(range(WIDE)), wide_branch, stream_results=True)
    probe.wait_for("start")
    first.kill()
    probe.open()
    worker(queuety=QUICK)
    results = completed(run)["results"]
    assert [(entry["index"], entry["output"]) for entry in results] == [(n, n) for n in range(WIDE)]


def test_nothing_of_a_wide_fan_out_runs_after_its_cancel(worker, probe):
    worker()
    run = fan_out(["watch"] * WIDE)
    probe.wait_for("start", 8)
    cancel_workflow(run)
    probe.wait_for("end", 8)
    another_run_completes()
    assert probe.count("start") == 8
    assert {job.status for job in step_of(run).jobs.all()} == {"cancelled"}

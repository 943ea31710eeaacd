"""`timeout` and `deadline` stop handlers."""

import pytest

from django_queuety.models import Attempt
from tests.support.commands import is_running
from tests.workers import acts
from tests.workers.scenes import (
    another_run_completes,
    attempts_spent,
    completed,
    failures,
    fan_out,
    several,
    starts,
    step_of,
    subprocesses,
    wait_for_step,
    wait_until_gone,
)

TIMEOUT = 0.5


@pytest.mark.parametrize("handler", [acts.branch, acts.async_branch])
def test_more_stuck_branches_than_slots_all_time_out(worker, handler):
    worker("--threads", 2, "--async-slots", 2)
    run = fan_out(["hang"] * 5, handler, timeout=TIMEOUT, fail_fast=False)
    assert failures(run) == dict.fromkeys(range(5), "JobTimeout")
    assert completed(fan_out(["ok"] * 4, handler))["succeeded"] == 4


def test_an_async_handler_is_cancelled_and_its_process_lives(worker, probe):
    worker()
    neighbour = fan_out(["gate"], acts.async_branch)
    probe.wait_for("start")
    run = fan_out(["hang"], acts.async_branch, timeout=TIMEOUT, max_attempts=2)
    assert failures(run) == {0: "JobTimeout"}
    assert attempts_spent(run) == {0: 2} and probe.count("cancelled") >= 2
    probe.open()
    completed(neighbour)
    assert starts(probe, neighbour) == {0: 1}


@pytest.mark.parametrize("handler", [acts.branch, acts.async_branch])
def test_its_subprocesses_are_killed(worker, probe, handler):
    worker()
    assert failures(fan_out(["spawn hang"], handler, timeout=1)) == {0: "JobTimeout"}
    wait_until_gone([*subprocesses(probe), probe.events("start")[0]["pid"]])


@pytest.mark.parametrize("act", ["resist", "block_loop", "hang_in_thread"])
def test_an_async_handler_that_cannot_be_cancelled_is_killed(worker, probe, act):
    worker()
    assert failures(fan_out([act], acts.async_branch, timeout=TIMEOUT)) == {0: "JobTimeout"}
    wait_until_gone([event["pid"] for event in probe.events("start")])


def test_a_def_handler_is_killed_once_its_neighbours_end_and_counts_until_then(worker, probe):
    command = worker("--grace", 600)
    neighbour = fan_out(["gate"])
    [first] = probe.wait_for("start")
    run = fan_out(["hang_once", "ok"], timeout=1, max_attempts=2, concurrency=1)
    command.wait_for_log("a job in it is overdue")
    another_run_completes()
    assert is_running(first["pid"])
    assert (starts(probe, run), step_of(run).running) == ({0: 1}, 1)
    probe.open()
    completed(neighbour)
    completed(run)
    assert not is_running(first["pid"])
    assert (starts(probe, neighbour), attempts_spent(run)) == ({0: 1}, {0: 1})
    attempt = Attempt.objects.filter(step__workflow=run).first()
    assert attempt.error_type == "JobTimeout" and "in hang_once" in attempt.traceback


def test_neighbours_that_outlast_the_grace_are_handed_back_at_no_cost(worker, probe):
    worker("--grace", 0.3)
    neighbour = fan_out(["gate"])
    probe.wait_for("start")
    assert failures(fan_out(["hang"], timeout=TIMEOUT)) == {0: "JobTimeout"}
    probe.wait_for("start", 2, run=neighbour.pk)
    probe.open()
    completed(neighbour)
    assert attempts_spent(neighbour) == {}


def test_a_late_result_is_refused_and_frees_its_process(worker, probe):
    command = worker("--grace", 600)
    neighbour = fan_out(["gate"])
    probe.wait_for("start")
    run = fan_out(["watch own_gate"], timeout=TIMEOUT)
    command.wait_for_log("a job in it is overdue")
    probe.open(0)
    assert failures(run) == {0: "JobTimeout"}
    assert probe.count("cancelled") and probe.count("end", run=run.pk)
    probe.open()
    completed(neighbour)
    assert starts(probe, neighbour) == {0: 1}


def test_the_clock_starts_with_the_handler(worker, probe):
    worker("--threads", 1)
    assert completed(fan_out(["nap"] * 15, timeout=2))["succeeded"] == 15


def test_a_branch_that_holds_the_gil_fails_no_neighbour(worker, probe):
    worker("--processes", 1)
    untimed = fan_out(["gate"])
    run = fan_out(["gate", "gate", "own_gate freeze"], timeout=2, fail_fast=False)
    probe.wait_for("start", 4)
    probe.open(2)
    probe.wait_for("frozen")
    probe.open()
    assert failures(run) == {2: "JobTimeout"}
    completed(untimed)
    assert (attempts_spent(run), attempts_spent(untimed)) == ({2: 1}, {})


@pytest.mark.parametrize("handler", [acts.branch, acts.async_branch])
def test_a_deadline_stops_running_handlers_on_every_worker(worker, probe, handler):
    several(worker, 2, "--threads", 1, "--async-slots", 1)
    run = fan_out(["ok", "hang", "hang", "hang"], handler, deadline=2, max_failures=3, max_attempts=3)
    stuck = probe.wait_for("start", 2, item="hang")
    assert failures(run) == dict.fromkeys([1, 2, 3], "DeadlineExceeded")
    assert run.status == "completed"
    if handler is acts.branch:
        wait_until_gone([event["pid"] for event in stuck])
    else:
        probe.wait_for("cancelled", 2)
    another_run_completes()
    assert probe.count("start") == 3


@pytest.mark.parametrize(
    ("handler", "item"),
    [(acts.branch, "spawn watch"), (acts.async_branch, "spawn hang"), (acts.async_branch, "hang_in_thread")],
)
def test_a_deadline_also_stops_what_a_handler_leaves_running(worker, probe, handler, item):
    worker()
    assert failures(fan_out([item], handler, deadline=2)) == {0: "DeadlineExceeded"}
    wait_until_gone([probe.events("start")[0]["pid"], *(event["subprocess"] for event in probe.events("spawned"))])


def test_a_deadline_stops_a_handler_whose_step_has_already_failed(worker, probe):
    worker()
    run = fan_out(["hang", "own_gate give_up"], deadline=2)
    started = probe.wait_for("start", 2)
    probe.open(1)
    wait_for_step(run, failed=2, running=0)
    assert failures(run) == {0: "DeadlineExceeded", 1: "PermanentError"}
    wait_until_gone([started[0]["pid"]])

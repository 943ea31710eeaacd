"""Races, controls and limits hold over all workers."""

from collections import Counter
from itertools import combinations

import pytest

from django_queuety import RetryAfter, cancel_workflow, pause_workflow, resume_workflow, retry_workflow, workflow
from tests.support import Probe
from tests.workers import acts
from tests.workers.scenes import (
    another_run_completes,
    attempts_spent,
    completed,
    failures,
    fan_out,
    most_at_once,
    several,
    starts,
    step_of,
    wait_for_step,
)

# Each handler, with the act in which it waits to be cancelled.
both_kinds = pytest.mark.parametrize(("handler", "wait"), [(acts.branch, "watch"), (acts.async_branch, "hang")])


@pytest.fixture
def two_workers(worker):
    """Each has room for two jobs of each kind."""
    return several(worker, 2, "--threads", 2, "--async-slots", 2)


@both_kinds
def test_losers_are_cancelled_on_every_worker(two_workers, probe, handler, wait):
    run = fan_out(["gate", wait, wait, wait], handler, mode="first_success")
    assert len({event["worker"] for event in probe.wait_for("start", 4)}) == 2
    probe.open()
    out = completed(run)
    probe.wait_for("cancelled", 3)
    assert completed(fan_out(["ok"] * 4, handler))["succeeded"] == 4
    assert (out["succeeded"], out["winner"]["index"]) == (1, 0)
    assert Counter(job.status for job in step_of(run).jobs.all()) == {"succeeded": 1, "superseded": 3}


def test_the_run_does_not_wait_for_losers_and_their_results_change_nothing(two_workers, probe):
    run = fan_out(["own_gate", "own_gate", "gate", "gate fail"], mode="quorum", quorum=2)
    probe.wait_for("start", 4)
    probe.open(0)
    probe.open(1)
    before = completed(run)
    probe.open()
    probe.wait_for("end", 3)
    for command in two_workers:
        assert command.stop() == 0
    assert completed(run) == before
    assert (before["succeeded"], before["failed"], attempts_spent(run)) == (2, 0, {})


@both_kinds
def test_cancel_reaches_every_worker(two_workers, probe, handler, wait):
    run = fan_out([wait] * 10, handler)
    probe.wait_for("start", 4)
    cancel_workflow(run)
    probe.wait_for("cancelled", 4)
    assert completed(fan_out(["ok"] * 4, handler))["succeeded"] == 4
    assert starts(probe, run) == Counter(range(4))
    assert (run.wait(0).status, step_of(run).succeeded) == ("cancelled", 0)


def test_pause_records_running_jobs_and_starts_no_more_until_resume(two_workers, probe):
    run = fan_out(["gate"] * 10)
    probe.wait_for("start", 4)
    pause_workflow(run)
    probe.open()
    wait_for_step(run, succeeded=4, running=0)
    another_run_completes()
    assert probe.count("start") == 4
    resume_workflow(run)
    completed(run)
    assert starts(probe, run) == Counter(range(10))


GATED_IMPORT = """
import os
from tests.support import Probe
if "QUEUETY_TEST_SETTINGS" in os.environ:
    Probe.current().note("importing")
    Probe.current().block("imported")

def handle(state):
    Probe.current().note("start")
"""


def test_a_job_that_is_cancelled_while_its_module_loads_never_starts(worker, probe, deploy):
    command = worker("--threads", 2, env=deploy("only", GATED_IMPORT))
    run = workflow("late").then(deploy.load("only").handle).dispatch()
    probe.wait_for("importing")
    cancel_workflow(run)
    # The worker hears of cancels in order, so this one shows that it has heard of the first.
    witness = fan_out(["watch"])
    probe.wait_for("start", run=witness.pk)
    cancel_workflow(witness)
    probe.wait_for("cancelled")
    probe.open("imported")
    assert command.stop() == 0
    assert probe.count("start") == 1


def test_a_retry_does_not_start_a_running_branch_again(two_workers, probe):
    run = fan_out(["gate", "own_gate fail_unless_fixed"])
    probe.wait_for("start", 2)
    probe.open(1)
    assert failures(run) == {1: "ValueError"}
    probe.open("fixed")
    retry_workflow(run)
    wait_for_step(run, succeeded=1)
    probe.open()
    completed(run)
    assert starts(probe, run) == {0: 1, 1: 2}


def test_concurrency_holds_over_three_workers(worker, probe):
    several(worker, 3, "--threads", 2)
    run = fan_out(["gate"] * 5 + ["nap", "ok", "ok"] * 20, concurrency=5)
    assert len({event["worker"] for event in probe.wait_for("start", 5)}) == 3
    another_run_completes()
    assert probe.count("start") == 5
    probe.open()
    completed(run)
    assert most_at_once(probe) == 5


def test_one_at_a_time_starts_nothing_after_the_win(two_workers, probe):
    run = fan_out(["fail", "fail", "ok", "ok", "ok"], mode="first_success", concurrency=1)
    assert completed(run)["winner"]["index"] == 2
    another_run_completes()
    assert [event["index"] for event in probe.events("start")] == [0, 1, 2]


def test_a_rate_is_shared_by_three_workers_and_their_runs(worker):
    several(worker, 3)
    runs = [fan_out(["ok"] * 12, rate_limit="20/s", rate_key="api") for _ in range(3)]
    for run in runs:
        completed(run)
    times = sorted(job.started_us / 1e6 for run in runs for job in step_of(run).jobs.all())
    # A start may follow its turn by a tenth of a second, and the next one be on time.
    for first, last in combinations(range(len(times)), 2):
        assert times[last] - times[first] >= (last - first) / 20 - 0.3


def throttled(state, item, index):
    acts.note("start")
    if index == 0 and Probe.current().count("start") == 1:
        raise RetryAfter(1)


def test_retry_after_holds_a_named_key_on_every_worker(two_workers, probe):
    run = fan_out([0, 1, 2], throttled, rate_limit="100/s", rate_key="api", concurrency=1)
    completed(run)
    first, *others = (event["time"] for event in probe.events("start"))
    assert len(others) == 3 and min(others) - first >= 0.99
    assert attempts_spent(run) == {}

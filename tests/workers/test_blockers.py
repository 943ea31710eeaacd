"""A handler that blocks its event loop or holds the GIL, and has no timeout."""

import sys

from django_queuety import workflow
from tests.support import wait_until
from tests.workers import acts
from tests.workers.scenes import (
    PATIENCE,
    QUICK,
    another_run_completes,
    attempts_spent,
    completed,
    fan_out,
    starts,
    step_of,
    wait_for_heartbeats,
)

STAND_IN = "Starting a process to stand in"


def test_a_blocked_loop_is_named_and_stood_in_for_and_its_job_is_left_to_finish(worker, probe):
    command = worker()
    blocker = fan_out(["ok", "block_until_gate"], acts.async_branch)
    [blocking] = probe.wait_for("blocking")
    instant = fan_out(["ok"], acts.async_branch)
    another_run_completes()
    completed(instant)
    assert step_of(instant).claims <= 3
    command.wait_for_log(
        f"The event loop of process {blocking['pid']} is blocked by run {blocker.pk}, step fan, branch 1 "
        "(tests.workers.acts.async_branch), at tests.support."
    )
    probe.open()
    completed(blocker)
    assert (starts(probe, blocker), attempts_spent(blocker)) == ({0: 1, 1: 1}, {})
    assert command.log.count("is blocked by") == command.log.count(STAND_IN) == 1


async def block_or_return(state):
    acts.note("start")
    if state["blocks"]:
        await acts.async_block_until_gate()


def test_jobs_that_were_claimed_with_a_blocker_and_had_not_started_run_elsewhere_once(worker, probe):
    """All three have a slot, and are loading their state on another thread, when the first blocks the loop."""
    runs = [workflow("step").then(block_or_return).dispatch({"blocks": blocks}) for blocks in (True, False, False)]
    command = worker("--threads", 1)
    assert [run.wait(PATIENCE).status for run in runs[1:]] == ["completed"] * 2
    probe.open()
    assert runs[0].wait(PATIENCE).status == "completed"
    assert command.stop() == 0
    assert [starts(probe, run) for run in runs] == [{0: 1}] * 3


def test_a_held_gil_is_named_and_the_jobs_in_line_behind_it_run_elsewhere_once(worker, probe):
    command = worker("--threads", 1)
    completed(fan_out(["ok"] * 100))  # So the worker believes that this handler is quick, and claims ahead.
    run = fan_out(["ok", "freeze", "ok", "ok"])
    [frozen] = probe.wait_for("frozen")
    for index in (2, 3):
        [end] = probe.wait_for("end", run=run.pk, index=index)
        assert end["pid"] != frozen["pid"]
    command.wait_for_log(
        f"Process {frozen['pid']} does not answer, as when a handler holds the GIL. "
        f"It is running run {run.pk}, step fan, branch 1 (tests.workers.acts.branch)."
    )
    assert starts(probe, run) == {0: 1, 1: 1, 2: 1, 3: 1}


def test_stand_ins_are_bounded_and_leave_when_they_are_not_needed(worker, probe):
    command = worker(queuety={"WORKER_TIMEOUT": 4 * QUICK["WORKER_TIMEOUT"]})
    runs = []
    for count in (1, 2):
        runs.append(fan_out(["block_until_gate"], acts.async_branch))
        blocking = probe.wait_for("blocking", count)
    wait_for_heartbeats(command, 3)
    another_run_completes()  # Their threads still work.
    assert command.log.count(STAND_IN) == 1
    probe.open()
    for run in runs:
        completed(run)
    wait_until(lambda: len({child.pid for child in command.children()} & {event["pid"] for event in blocking}) == 1)
    completed(fan_out(["ok"], acts.async_branch))


# A worker that notes what its supervisor would tell the admin.
WATCHED = """
import json, django
from django.core.management import call_command
django.setup()
from django_queuety.worker.supervisor import Supervisor
from tests.support import Probe

def tend(self, tend=Supervisor.tend):
    tend(self)
    Probe.current().note("blockers", found=[blocker._asdict() for blocker in self.blockers()])

Supervisor.tend = tend
call_command("queuety_worker", processes=1)
"""


def test_the_supervisor_lists_blockers_and_says_when_it_cannot_tell_which(manage, probe):
    manage(program=(sys.executable, "-c", WATCHED)).wait_ready()

    def listed(count):
        def latest():
            found = probe.events("blockers")[-1]["found"]
            return len(found) == count and [found]

        [found] = wait_until(latest)
        return [(one["run_id"], one["step_name"], one["index"], one["blocks"], one["certain"]) for one in found]

    run = fan_out(["gate", "block_until_gate"], acts.async_branch)
    assert listed(1) == [(run.pk, "fan", 1, "loop", True)]
    probe.open()
    assert listed(0) == []
    run = fan_out(["hang", "own_gate freeze"])
    probe.wait_for("start", 2, run=run.pk)
    probe.open(1)
    assert listed(2) == [(run.pk, "fan", index, "process", False) for index in (0, 1)]

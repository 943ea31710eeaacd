"""SIGTERM, SIGHUP and Ctrl-C."""

import multiprocessing
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support import Probe, wait_until
from tests.support.commands import Command
from tests.workers import acts
from tests.workers.scenes import (
    another_run_completes,
    attempts_spent,
    completed,
    fan_out,
    outputs,
    starts,
    step_of,
    subprocesses,
    wait_until_gone,
)

# The tests themselves may be running under nohup.
HEEDING_HANGUP = (
    sys.executable,
    "-c",
    "import os, signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
    "os.execv(sys.executable, [sys.executable, 'manage.py', *sys.argv[1:]])",
)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (Command.signal, signal.SIGTERM),
        (Command.signal_group, signal.SIGINT),
        (Command.signal_all, signal.SIGTERM),
        (Command.signal_all, signal.SIGHUP),
    ],
    ids=["parent", "ctrl-c", "every process", "hangup"],
)
def test_running_jobs_finish_and_nothing_new_starts(worker, probe, send, number):
    command = worker("--threads", 2, "--async-slots", 2, program=HEEDING_HANGUP)
    runs = [fan_out(["gate"] * 5), fan_out(["gate"] * 5, acts.async_branch)]
    probe.wait_for("start", 4)
    send(command, number)
    command.wait_for_log("Stopping.")
    probe.open()
    assert command.wait() == 0
    assert [(step.succeeded, step.running) for step in map(step_of, runs)] == [(2, 0), (2, 0)]
    assert probe.count("start") == 4
    assert "Traceback" not in command.log
    wait_until(lambda: not command.children())


def test_under_nohup_a_hangup_changes_nothing(worker, probe):
    command = worker(program=("nohup", sys.executable, "manage.py"))
    run = fan_out(["gate"])
    probe.wait_for("start")
    command.signal_all(signal.SIGHUP)
    another_run_completes()
    probe.open()
    completed(run)
    assert starts(probe, run) == {0: 1} and "Stopping" not in command.log


def test_jobs_past_the_grace_are_handed_back_at_no_cost(worker, probe):
    command = worker("--grace", 0.3)
    runs = [fan_out(["spawn gate"]), fan_out(["gate"], acts.async_branch)]
    probe.wait_for("start", 2)
    started = subprocesses(probe)
    assert command.stop() == 0
    wait_until_gone(started)
    assert [step_of(run).running for run in runs] == [0, 0]
    probe.open()
    worker()
    for run in runs:
        completed(run)
        assert (starts(probe, run), attempts_spent(run)) == ({0: 2}, {})
    assert {event["attempt"] for event in probe.events("start")} == {1}


def test_a_second_ctrl_c_does_not_wait_for_the_grace(worker, probe):
    command = worker("--grace", 600)
    run = fan_out(["freeze"])
    probe.wait_for("frozen")
    command.signal_group(signal.SIGINT)
    command.wait_for_log("Stopping.")
    # One that comes straight after the first is taken for its echo, so press as an impatient person does.
    wait_until(lambda: command.signal(signal.SIGINT) or not command.alive or "Worker stopped" in command.log)
    command.wait()
    wait_until(lambda: not command.children())
    assert (step_of(run).running, attempts_spent(run)) == (0, {})


def test_a_signal_while_its_children_start_is_a_clean_exit(worker):
    command = worker(ready=False)

    def has_a_child():
        with suppress(psutil.Error):  # Start-up also runs short-lived programs.
            return any("queuety_worker" in " ".join(child.cmdline()) for child in command.children())

    wait_until(has_a_child)
    command.signal_group(signal.SIGTERM)
    assert command.wait() == 0
    wait_until(lambda: not command.children())


def terminate_a_fork(state, item, index):
    probe = Probe.current()
    process = multiprocessing.get_context("fork").Process(target=lambda: (probe.note("forked"), acts.hang()))
    process.start()
    probe.wait_for("forked")
    process.terminate()
    process.join(30)
    return process.exitcode


def terminate_a_new_fork(state, item, index):
    process = multiprocessing.get_context("fork").Process(target=acts.hang)
    process.start()
    process.terminate()
    process.join(30)
    return process.exitcode


def test_a_handlers_own_processes_still_heed_sigterm(worker):
    worker()
    assert outputs(fan_out([0], terminate_a_fork)) == [-signal.SIGTERM]
    assert outputs(fan_out([0] * 5, terminate_a_new_fork, concurrency=1)) == [-signal.SIGTERM] * 5

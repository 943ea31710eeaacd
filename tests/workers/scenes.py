"""Dispatching `acts`, and reading what became of them."""

import time
from collections import Counter
from itertools import accumulate

import psutil

from django_queuety import workflow
from django_queuety.models import Attempt, Step, Worker
from tests.support import wait_until
from tests.support.commands import is_running
from tests.workers import acts

PATIENCE = 60  # For a whole run, which may need several processes started one after another.
# Short enough to wait for, and long enough that a busy machine's stall does not pass for a death.
WORKER_TIMEOUT = 1.5
QUICK = {"WORKER_TIMEOUT": WORKER_TIMEOUT}


def fan_out(items, handler=acts.branch, *, delay=None, **options):
    """Dispatch one fan-out. Unless it says otherwise, a branch has one attempt, so that a lost one shows."""
    options = {"max_attempts": 1, "backoff": [0]} | options
    flow = workflow("scene").for_each("items", handler, "out", name="fan", **options)
    return flow.dispatch({"items": items}, delay=delay)


def completed(run):
    """Wait for the run to complete, and return its aggregate."""
    assert (run.wait(PATIENCE).status, run.error) == ("completed", "")
    return run.state["out"]


def outputs(run):
    return [entry["output"] for entry in completed(run)["results"]]


def failures(run):
    """Wait for the run to end, and return the error type of each failed branch."""
    return {entry["index"]: entry["error_type"] for entry in run.wait(PATIENCE).state["out"]["failures"]}


def step_of(run):
    return Step.objects.get(workflow=run)


def wait_for_step(run, **values):
    def current():
        step = step_of(run)
        return {name: getattr(step, name) for name in values}

    wait_until(lambda: current() == values, message=lambda: f"{values}, not {current()}")


def attempts_spent(run):
    return Counter(Attempt.objects.filter(step__workflow=run, counted=True).values_list("job__index", flat=True))


def starts(probe, run):
    """How often each branch has started."""
    return Counter(event["index"] for event in probe.events("start", run=run.pk))


def most_at_once(probe):
    return max(accumulate({"start": 1, "end": -1}.get(event["event"], 0) for event in probe.events()))


def another_run_completes(**options):
    """It also shows that a worker has looked for work since this call."""
    assert outputs(fan_out(["fine"], acts.echo, **options)) == ["fine"]


def wait_for_heartbeats(command, seconds):
    """Return once that worker's heartbeats have gone on for so long."""
    row = Worker.objects.filter(pid=command.pid)
    until = wait_until(row.first).heartbeat_us + seconds * 1_000_000
    wait_until(row.filter(heartbeat_us__gte=until).exists)


def wait_until_gone(pids):
    assert pids
    wait_until(lambda: not any(map(is_running, pids)), message=f"the end of processes {pids}")


def subprocesses(probe):
    return [event["subprocess"] for event in probe.wait_for("spawned", 2)]


def several(worker, count, *arguments, **options):
    """Start workers side by side, and wait until all are ready."""
    commands = [worker(*arguments, ready=False, **options) for _ in range(count)]
    for command in commands:
        command.wait_ready()
    return commands


def busy_share(command, wait):
    """The share of one core that a worker's processes use during `wait()`."""
    processes = [psutil.Process(command.pid), *command.children()]

    def used():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before, since = used(), time.monotonic()
    wait()
    return (used() - before) / (time.monotonic() - since)

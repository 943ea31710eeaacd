"""Early settlement, fairness and memory in very wide fan-outs."""

from functools import partial

import psutil
from django.db import connection

import django_queuety
from benchmarks import processes
from benchmarks.measure import Stopwatch, check, timed, wait_until
from benchmarks.site import flows, journal
from benchmarks.wide import handlers
from benchmarks.wide.probes import MILLION, fanout_rate, peak_memory, spread, warm_workers
from benchmarks.wide.registry import Figure, Figures, Size, scenario

RACERS = 20


def _race() -> float:
    """The seconds from the winner's return until the last loser saw its cancellation."""
    run = flows.start(flows.fan_out(handlers.racer, None, mode="first_success"), RACERS)
    wait_until("the losers are cancelled", lambda: len(journal.read(f"cancelled-{run.pk}")) == RACERS - 1, limit=60)
    check("The winner", flows.finish(run).state["fan"]["winner"]["index"], 0)
    check("The workers in the race", len({event.subject for event in journal.read(f"started-{run.pk}")}), 2)
    [won] = journal.read(f"won-{run.pk}")
    return max(event.time for event in journal.read(f"cancelled-{run.pk}")) - won.time


@scenario("How soon after a win the last loser is cancelled, on two workers")
def losers(size: Size) -> Figures:
    limit = 100 if connection.vendor == "postgresql" else 1_000  # SQLite has no notifications.
    # Each worker has slots for 12 of the racers, so the race cannot fit on one.
    with warm_workers("--async-slots=6", count=2):
        yield spread(f"{RACERS - 1} async losers", [_race() for _ in range(size(20, least=3))], limit_ms=limit)


@scenario("A 3-branch run beside a million branches of 50 ms")
def fairness(size: Size) -> Figures:
    branches = size(MILLION, least=20_000)
    with warm_workers():
        wide = flows.start(handlers.SLEEPY, branches, sleep=0.05)
        wait_until("the wide run is under way", wide.steps.filter(name="fan", succeeded__gte=100).exists)
        samples = Stopwatch(flows.runner()).latencies(size(50))
        django_queuety.cancel_workflow(wide)  # Raises if it did not last for the whole measurement.
    yield spread(f"beside {branches:,} branches", samples, limit_ms=250)


@scenario("A first success over a million items, from dispatch to completion")
def first_success(size: Size) -> Figures:
    flow, items = flows.fan_out(handlers.needle, None, mode="first_success", max_attempts=1), size(MILLION, least=1_000)
    with warm_workers():
        for first in (0, 500):
            seconds, run = timed(partial(flows.complete, flow, items, first=first))
            fan = run.state["fan"]
            check("One success, and a right one", (fan["succeeded"], fan["winner"]["item"] >= first), (1, True))
            yield Figure(f"{items:,} items, of which the first {first} fail", {"s": seconds}, {"s": 2})


@scenario("The peak memory of every process, for a million branches with `stream_results`")
def memory(size: Size) -> Figures:
    with warm_workers() as [pid]:
        coordinator, *children = processes.family(pid)
        roles = {"the caller": psutil.Process(), "the worker command": coordinator}
        roles |= {f"its process {number} of {len(children)}": child for number, child in enumerate(children, 1)}
        with peak_memory(list(roles.values())) as peaks:
            yield fanout_rate("the run", size(MILLION), flows.fan_out(stream_results=True))
        check("The worker's processes", set(processes.family(pid)), {coordinator, *children})
    for role, process in roles.items():
        yield Figure(role, {"MB": peaks[process.pid]}, {"MB": 250})

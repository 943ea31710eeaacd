"""The same work on databases and workers in less comfortable states."""

import os
import time

import psycopg
from django.db import connection

from benchmarks import processes
from benchmarks.measure import Stopwatch
from benchmarks.site import flows
from benchmarks.site.workers import workers
from benchmarks.wide import handlers, history
from benchmarks.wide.probes import cost, fanout_rate, spread, standard_workloads, warm_workers
from benchmarks.wide.proxy import distant_database
from benchmarks.wide.registry import Figure, Figures, Size, scenario


@scenario("The standard workloads on tables that hold a million finished jobs")
def full_tables(size: Size) -> Figures:
    history.fill(size(100_000))
    for setting in ("just filled", "vacuumed"):
        with warm_workers():
            yield from standard_workloads(f"{history.describe()}, {setting}", size)
        history.vacuum()


@scenario("The standard workloads while another transaction holds an old snapshot", needs_postgres=True)
def old_snapshot(size: Size) -> Figures:
    with warm_workers():
        yield from standard_workloads("no snapshot", size)
        with psycopg.connect(os.environ["BENCH_DATABASE_URL"]) as reader:
            reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            reader.execute("SELECT count(*) FROM bench_credit")
            yield from standard_workloads("a new snapshot", size)
            yield fanout_rate("a wide fan-out under it", size(200_000))
            yield from standard_workloads("the same snapshot after that", size)


def _at_distance(milliseconds: int, size: Size) -> Figures:
    with distant_database(milliseconds / 1000), warm_workers(), connection.cursor() as cursor:
        yield Figure("SELECT 1", cost(lambda: cursor.execute("SELECT 1"), 50)[0])
        yield from standard_workloads(f"{milliseconds} ms away", size)
        yield fanout_rate("50 ms branches on 16 threads (ideal: 320/s)", size(1_000), handlers.SLEEPY, 0.05)


@scenario("The standard workloads with 1 ms added to each round trip to the database", needs_postgres=True)
def away_1ms(size: Size) -> Figures:
    return _at_distance(1, size)


@scenario("The same with 5 ms", needs_postgres=True)
def away_5ms(size: Size) -> Figures:
    return _at_distance(5, size)


@scenario("One and eight worker commands on one fan-out")
def eight_workers(size: Size) -> Figures:
    for count in (1, 8):
        with warm_workers(count=count):
            setting = f"{count} x queuety_worker"
            yield fanout_rate(f"instant branches, {setting}", size(100_000))
            slow = f"50 ms branches (ideal: {320 * count:,}/s), {setting}"
            yield fanout_rate(f"{slow}, of a handler that was instant until now", size(640 * count), sleep=0.05)
            yield fanout_rate(slow, size(640 * count), handlers.SLEEPY, 0.05)
            yield spread(f"latency, {setting}", Stopwatch(flows.runner()).latencies(size(50)))


@scenario("An idle worker's CPU and memory")
def idle(size: Size) -> Figures:
    seconds = size(10, least=2)
    with warm_workers() as [pid]:
        family = processes.family(pid)
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(seconds)
        used = sum(sum(process.cpu_times()[:2]) for process in family) - before
        memory = sum(process.memory_info().rss for process in family) / 1e6
    yield Figure(f"{len(family)} processes over {seconds} s", {"% of a core": 100 * used / seconds, "MB": memory})


@scenario("An idle worker's round trips to the database", needs_postgres=True)
def idle_queries(size: Size) -> Figures:
    seconds = size(10, least=2)
    with distant_database(0) as sends, warm_workers():
        before = sends()
        time.sleep(seconds)
        yield Figure(f"over {seconds} s", {"round trips/s": (sends() - before) / seconds})


@scenario("A worker's start, first run and stop")
def startup(size: Size) -> Figures:
    starts, first_runs, stops = [], [], []
    for _ in range(size(5, least=2)):
        began = time.perf_counter()
        with workers():
            starts.append(time.perf_counter() - began)
            first_runs.append(Stopwatch(flows.runner()).seconds(1, 3))
            stopping = time.perf_counter()
        stops.append(time.perf_counter() - stopping)
    yield spread("until ready", starts)
    yield spread("its first run", first_runs)
    yield spread("from SIGTERM until it exits", stops)

"""What an application's own code pays."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from django.db import connection, transaction
from django.test import Client

from benchmarks.measure import Stopwatch, check, expected_total, timed, wait_until
from benchmarks.site import flows, journal
from benchmarks.wide import handlers
from benchmarks.wide.probes import cost, rate, spread, standard_workloads, warm_workers
from benchmarks.wide.registry import Figure, Figures, Size, scenario
from django_queuety.models import Workflow


@scenario("`dispatch` inside a request's transaction")
def dispatch(size: Size) -> Figures:
    client, repeats, keys = Client(), size(200), itertools.count()

    def request(label: str, path: str, new_runs: int, ids: int = 0, key: str = "") -> Figure:
        def post() -> int:
            return client.post(path, {"ids": ids} | ({"key": key.format(next(keys))} if key else {})).status_code

        before = Workflow.objects.count()
        values, status = cost(post, repeats)
        check(f"The status and new runs for {label}", (status, Workflow.objects.count() - before), (200, new_runs))
        return Figure(label, values)

    yield request("a view that does nothing", "/nothing/", 0)
    yield request("a small state", "/dispatch/", repeats)
    yield request("a state with 10,000 ids", "/dispatch/", repeats, ids=10_000)
    yield request("a new idempotency_key", "/dispatch/", repeats, key="new-{}")
    yield request("a repeated idempotency_key", "/dispatch/", 1, key="same")


@scenario("The standard workloads with a receiver of `workflow_completed`")
def receiver(size: Size) -> Figures:
    with warm_workers():
        yield from standard_workloads("no receiver", size)
    last_unheard = Workflow.objects.latest("id").pk
    with warm_workers(BENCH_RECEIVER="1"):
        yield from standard_workloads("a receiver", size)
        runs = set(Workflow.objects.filter(pk__gt=last_unheard).values_list("pk", flat=True))
        wait_until(
            "every run is heard of", lambda: runs <= {one.subject for one in journal.read("completed")}, limit=60
        )


@scenario("`wait` from 100 threads")
def waiters(size: Size) -> Figures:
    threads, each = size(100), 5

    def woken_at(run: Workflow) -> float:
        try:
            flows.finish(run)
            return time.monotonic()
        finally:
            connection.close()

    def own_runs(_: int) -> list[float]:
        try:
            return [Stopwatch(flows.runner()).seconds(1, 3) for _ in range(each)]
        finally:
            connection.close()

    with warm_workers(), ThreadPoolExecutor(threads) as pool:
        run = flows.start(handlers.SLEEPY, 1, sleep=3)  # Long enough for every thread to be waiting.
        woken = list(pool.map(woken_at, [Workflow.objects.get(pk=run.pk) for _ in range(threads)]))
        ended = flows.finish(run).state["fan"]["winner"]["output"]["ended"]
        yield spread(f"{threads} threads on one run, from its last branch's end", [moment - ended for moment in woken])
        seconds, samples = timed(lambda: list(itertools.chain(*pool.map(own_runs, range(threads)))))
        yield rate(f"{threads} threads that dispatch and wait", len(samples), seconds, "runs")
        yield spread("each of those runs", samples)


@scenario("`testing.drain()` inside a transaction, as in a TestCase")
def drain(size: Size) -> Figures:
    from django_queuety import testing

    for runs, branches in ((1, 3), (size(100), 10), (1, size(10_000))):
        with transaction.atomic():
            started = [flows.start(flows.PLAIN, branches) for _ in range(runs)]
            values, _ = cost(testing.drain)
            check("The sums", [flows.finish(run).state["total"] for run in started], [expected_total(branches)] * runs)
            transaction.set_rollback(True)
        yield Figure(f"{runs:,} x {branches:,} branches", values)

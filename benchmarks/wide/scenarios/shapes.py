"""Runs of unusual shape or size."""

import os

from benchmarks.measure import check, expected_total, timed
from benchmarks.site import flows
from benchmarks.wide import handlers
from benchmarks.wide.probes import fanout_rate, rate, warm_workers
from benchmarks.wide.registry import Figures, Size, scenario
from django_queuety import workflow


def _chain(label: str, steps: int, **state: object) -> Figures:
    flow = workflow("chain")
    for _ in range(steps):
        flow = flow.then(handlers.count)
    seconds, run = timed(lambda: flows.finish(flow.dispatch(state)))
    check("The final state", run.state, {**state, "count": steps})
    yield rate(label, steps, seconds, "steps")


@scenario("A chain of 1,000 `then` steps")
def chain(size: Size) -> Figures:
    with warm_workers():
        yield from _chain("short chain", 10)
        yield from _chain("long chain", size(1_000))


@scenario("10,000 branches that each return 10 KB")
def large_outputs(size: Size) -> Figures:
    with warm_workers():
        for label, streams in (("as a list", False), ("with stream_results", True)):
            yield fanout_rate(label, size(10_000), flows.fan_out(handlers.padded, stream_results=streams), bytes=10_000)


@scenario("A state of 10 MB, through a fan-out and through a chain")
def large_state(size: Size) -> Figures:
    rows = [{"id": row, "text": os.urandom(38).hex()} for row in range(size(100_000))]  # 100 bytes each.
    with warm_workers():
        yield fanout_rate("three branches", 3, rows=rows)
        yield fanout_rate("fanout", size(10_000), rows=rows)
        yield from _chain("chain", 20, rows=rows)


@scenario("A fan-out with async handlers, with `batch_size` and with a `timeout`")
def variants(size: Size) -> Figures:
    with warm_workers():
        yield fanout_rate("plain", size(10_000))
        yield fanout_rate("async", size(10_000), flows.fan_out(flows.async_branch))
        yield fanout_rate("timeout=60", size(10_000), flows.fan_out(timeout=60))
        yield fanout_rate("items in batches of 100", size(100_000), flows.fan_out(handlers.batch, batch_size=100))


@scenario("Half of 10,000 branches fail")
def failures(size: Size) -> Figures:
    branches = size(5_000) * 2
    tolerant = flows.fan_out(handlers.fragile, max_attempts=1, max_failures="50%")
    with warm_workers():
        seconds, state = timed(lambda: flows.complete(tolerant, branches, every=2).state)
        check("The failures", len(state["fan"]["failures"]), branches // 2)
        check("The even items' sum", state["total"], 2 * expected_total(branches // 2))
        yield rate("for good, and are tolerated", branches, seconds)
        yield fanout_rate("once, then succeed", branches, flows.fan_out(handlers.flaky, backoff=[0]))

"""Ways of measuring that several scenarios share."""

import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psutil
from django.db import connection

from benchmarks.measure import Stopwatch, percentile, timed
from benchmarks.site import flows
from benchmarks.site.workers import workers
from benchmarks.wide.registry import Figure, Figures, Size

T = TypeVar("T")
MILLION = 1_000_000


@contextmanager
def warm_workers(*flags: str, count: int = 1, **variables: str) -> Iterator[list[int]]:
    """Workers that have already run the standard workflow, so that no figure includes their first imports."""
    with workers(*flags, count=count, **variables) as pids:
        Stopwatch(flows.runner()).seconds(10, 10)
        yield pids


def rate(label: str, count: int, seconds: float, what: str = "branches") -> Figure:
    return Figure(label, {what: count, "s": seconds, f"{what}/s": count / seconds})


def spread(label: str, seconds: Sequence[float], *, limit_ms: float | None = None) -> Figure:
    values = {"ms median": 1000 * percentile(seconds, 0.5), "ms worst": 1000 * max(seconds)}
    return Figure(label, values, {"ms worst": limit_ms} if limit_ms else {})


def cost(action: Callable[[], T], repeats: int = 1) -> tuple[dict[str, float], T]:
    """The median time of an action, the most queries that it made on this thread, and its last result."""
    queries: list[int] = []
    seconds: list[float] = []

    def count(execute: Callable[..., Any], *arguments: Any) -> Any:
        queries[-1] += 1
        return execute(*arguments)

    with connection.execute_wrapper(count):
        for _ in range(repeats):
            queries.append(0)
            elapsed, result = timed(action)
            seconds.append(elapsed)
    return {"ms": 1000 * statistics.median(seconds), "queries": max(queries)}, result


def fanout_rate(label: str, branches: int, flow: Any = flows.PLAIN, sleep: float = 0, **state: object) -> Figure:
    return rate(label, branches, Stopwatch(flows.runner(flow, **state)).seconds(1, branches, sleep))


def standard_workloads(setting: str, size: Size) -> Figures:
    """The `peers` suite's fanout, many and latency, for comparing one setting with another."""
    stopwatch, runs = Stopwatch(flows.runner()), size(500)
    yield fanout_rate(f"fanout, {setting}", size(10_000))
    yield rate(f"many, {setting}", runs, stopwatch.seconds(runs, 10), "runs")
    yield spread(f"latency, {setting}", stopwatch.latencies(size(50)))


@contextmanager
def peak_memory(watched: Sequence[psutil.Process]) -> Iterator[dict[int, float]]:
    """The most resident megabytes of each process, by id, sampled every 20 ms during the block."""
    peaks: dict[int, float] = defaultdict(float)
    done = threading.Event()

    def sample() -> None:
        for process in watched:
            with suppress(psutil.NoSuchProcess):
                peaks[process.pid] = max(peaks[process.pid], process.memory_info().rss / 1e6)

    def watch() -> None:
        while not done.wait(0.02):
            sample()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
    sample()

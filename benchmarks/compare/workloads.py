"""The `peers` suite's three main workloads, and wide runs of branches that do nothing or use the ORM."""

from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

from benchmarks.measure import Stopwatch, branch_output
from benchmarks.site import flows
from benchmarks.site.flows import Output, State
from benchmarks.site.models import Credit


class Workload(NamedTuple):
    name: str
    size: int  # How many branches or runs it times.
    seconds: Callable[[int], float]  # Does so many, and returns how long they took.


def read_and_write(state: State, item: int, index: int) -> Output:
    first = Credit.objects.get(pk=1)
    Credit.objects.create(amount=first.amount)
    return branch_output(item)


async def async_read_and_write(state: State, item: int, index: int) -> Output:
    first = await Credit.objects.aget(pk=1)
    await Credit.objects.acreate(amount=first.amount)
    return branch_output(item)


def _one_run(handler: Callable[..., Any]) -> Callable[[int], float]:
    stopwatch = Stopwatch(flows.runner(flows.fan_out(handler)))
    return lambda branches: stopwatch.seconds(1, branches)


_STANDARD = Stopwatch(flows.runner())

WORKLOADS = [
    Workload("fanout, one branch", 50_000, lambda count: sum(_STANDARD.seconds(1, count // 5) for _ in range(5))),
    Workload("many, one run", 2_000, lambda count: sum(_STANDARD.seconds(count // 4, 10) for _ in range(4))),
    Workload("latency, one run", 60, lambda count: count * median(_STANDARD.latencies(count))),
    Workload("no-op def, one branch", 50_000, _one_run(flows.branch)),
    Workload("no-op async, one branch", 50_000, _one_run(flows.async_branch)),
    Workload("ORM def, one branch", 3_000, _one_run(read_and_write)),
    Workload("ORM async, one branch", 3_000, _one_run(async_read_and_write)),
]

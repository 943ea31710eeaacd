"""How closely `concurrency` and `rate_limit` are used, without being passed."""

from itertools import accumulate
from typing import Any

from benchmarks.measure import check, expected_total, timed
from benchmarks.site import flows
from benchmarks.wide import handlers
from benchmarks.wide.probes import warm_workers
from benchmarks.wide.registry import Figure, Figures, Size, scenario


def _clocked(branches: int, sleep: float, **options: Any) -> tuple[float, list[tuple[float, float]]]:
    """The seconds that a run took, and when each of its branches began and ended."""
    flow = flows.fan_out(handlers.clocked, **options)
    seconds, run = timed(lambda: flows.complete(flow, branches, sleep))
    check("The sum", run.state["total"], expected_total(branches))
    return seconds, [(entry["output"]["began"], entry["output"]["ended"]) for entry in run.state["fan"]["results"]]


def _most_at_once(spans: list[tuple[float, float]]) -> int:
    changes = sorted(change for began, ended in spans for change in ((began, 1), (ended, -1)))
    return max(accumulate(step for _, step in changes))


@scenario("Steps with `concurrency`, on two workers")
def concurrency(size: Size) -> Figures:
    with warm_workers(count=2):
        for limit, branches, sleep in ((1, size(500), 0), (10, size(5_000), 0), (10, size(1_000), 0.05)):
            seconds, spans = _clocked(branches, sleep, concurrency=limit)
            most = _most_at_once(spans)
            check(f"{most} at once is within the limit of {limit}", most <= limit, True)
            values = {"branches/s": branches / seconds, "at once": most}
            ideal = {"branches/s ideal": limit / sleep} if sleep else {}
            yield Figure(f"concurrency={limit}, {branches:,} branches of {sleep * 1000:g} ms", values | ideal)


@scenario("Steps with `rate_limit`, on two workers")
def rate_limit(size: Size) -> Figures:
    with warm_workers(count=2):
        for limit in (50, 500, 5_000):
            branches = size(3 * limit)
            seconds, spans = _clocked(branches, 0, rate_limit=f"{limit}/s", rate_key=f"at-{limit}")
            busiest = _most_at_once([(began, began + 1) for began, _ in spans])
            values = {"branches/s": branches / seconds, "starts in the busiest second": busiest}
            # A handler sees its start a little after the engine allowed it, and by a varying amount.
            yield Figure(
                f"rate_limit={limit}/s, {branches:,} branches", values, {"starts in the busiest second": limit * 1.1}
            )

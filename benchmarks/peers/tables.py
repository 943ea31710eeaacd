"""The results as Markdown: against the targets, and system by system."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.output import number, table
from benchmarks.peers.catalogue import IO_SLEEP, IO_SLOTS, SYSTEMS
from benchmarks.peers.results import Result


class Target(NamedTuple):
    workload: str
    against: tuple[str, str] | None  # A system and a workload. None is the ideal time.
    floor: float
    goal: float
    is_cost: bool = False  # The ratio is of times, so lower is better.


TARGETS = (
    Target("fanout", ("pgqueuer", "fanout"), 2, 4),
    Target("many", ("pgqueuer-join", "many"), 4, 8),
    Target("latency", ("pgqueuer-join", "latency"), 1, 2),
    Target("io", None, 1.15, 1.05, is_cost=True),
    Target("io-async", None, 1.15, 1.05, is_cost=True),
    Target("atomic", ("pgqueuer-join", "fanout"), 0.5, 1),
    Target("fanout-100k", ("queuety", "fanout"), 1.3, 1, is_cost=True),
    Target("fanout-1m", ("queuety", "fanout"), 1.5, 1, is_cost=True),
    Target("sqlite", ("queuety", "fanout"), 0.7, 1),
)


def _target_rows(results: Sequence[Result]) -> Iterator[list[str]]:
    found = {(result.system, result.workload): result for result in results}
    for target in TARGETS:
        if not (ours := found.get(("queuety", target.workload))):
            continue
        if target.against is None:
            ideal = math.ceil(ours.size / IO_SLOTS) * IO_SLEEP
            against, speed = f"the ideal: {number(ideal)} s", ideal / ours.median
        elif theirs := found.get(target.against):
            name = f"{theirs.size:,} on PostgreSQL" if theirs.system == "queuety" else SYSTEMS[theirs.system].title
            against, speed = f"{name}: {theirs}", ours.speed / theirs.speed
        else:
            continue
        ratio, sign, kind = (1 / speed, -1, "cost") if target.is_cost else (speed, 1, "speed")
        reached = [name for name in ("goal", "floor") if sign * ratio >= sign * getattr(target, name)]
        limits = [f"{target.floor:g}x", f"{target.goal:g}x"]
        yield [ours.title, str(ours), against, f"{ratio:.2f}x the {kind}", *limits, reached[0] if reached else "MISSED"]


def _result_row(result: Result) -> list[str]:
    spread = f"{number(min(result.samples))} to {number(max(result.samples))}" if result.samples[1:] else ""
    title = SYSTEMS[result.system].title
    return [result.workload, title, str(result), spread, f"{result.size:,}", str(len(result.samples))]


def render(results: Sequence[Result]) -> Iterator[str]:
    yield table(["Workload", "System", "Median", "Range", "Size", "Trials"], list(map(_result_row, results)))
    if rows := list(_target_rows(results)):
        yield table(["Workload", "django-queuety", "Against", "Ratio", "Floor", "Goal", "Reached"], rows)

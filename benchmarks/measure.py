"""The measuring code that every system and scenario shares."""

import math
import random
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 900  # Seconds after which any one wait is a failure.

# Does `runs` runs of `branches` branches that each sleep `sleep` seconds, and returns one answer for each run.
Runner = Callable[[int, int, float], list[int]]


class WrongResult(Exception):
    """The work was not done right, so its time means nothing."""


def check(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise WrongResult(f"{what}: expected {expected!r:.300}, found {found!r:.300}")


def scaled(size: int, scale: float, least: int = 10) -> int:
    return min(size, max(least, round(size * scale)))


def timed(action: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def percentile(samples: Iterable[float], share: float) -> float:
    ordered = sorted(samples)
    return ordered[math.ceil(share * len(ordered)) - 1]


def wait_until(what: str, condition: Callable[[], object], *, interval: float = 0.005, limit: float = PATIENCE) -> None:
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {limit} s until {what}.")
        time.sleep(interval)


def branch_output(index: int) -> dict[str, int]:
    """What a branch returns, in every system."""
    return {"n": index * 2}


def branch_work(index: int, sleep: float) -> dict[str, int]:
    if sleep:
        time.sleep(sleep)
    return branch_output(index)


def total(outputs: Iterable[dict[str, int]]) -> int:
    """The join, in every system that has the outputs in Python."""
    return sum(output["n"] for output in outputs)


def expected_total(branches: int) -> int:
    return branches * (branches - 1)


class Stopwatch:
    """Times a runner from the first dispatch until the caller holds every answer, and checks the answers.

    A runner that `joins` answers with the sum of a run's outputs. One that does not answers with the jobs done.
    """

    def __init__(self, runner: Runner, *, joins: bool = True) -> None:
        self.runner = runner
        self.joins = joins

    def seconds(self, runs: int, branches: int, sleep: float = 0) -> float:
        seconds, answers = timed(lambda: self.runner(runs, branches, sleep))
        check("The runs' answers", answers, [expected_total(branches) if self.joins else branches] * runs)
        return seconds

    def warm_up(self, sleep: float = 0) -> None:
        self.seconds(1, 3, sleep)  # Returns once one worker is up. Most systems give no sign of the others.
        time.sleep(1)
        self.seconds(10, 10, sleep)

    def latencies(self, count: int) -> list[float]:
        """The seconds of `count` three-branch runs, each after a pause that is out of step with any poll."""
        pauses = random.Random(0)
        samples = []
        for _ in range(count):
            time.sleep(pauses.uniform(0.02, 0.04))
            samples.append(self.seconds(1, 3))
        return samples

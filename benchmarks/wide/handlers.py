"""Handlers and workflows that only the scenarios use. Workers import this, so it imports no measuring tools."""

import asyncio
import os
import time

from benchmarks.measure import branch_output, branch_work, total
from benchmarks.site import flows, journal
from benchmarks.site.flows import Output, State, fan_out
from django_queuety import current_job, workflow


def count(state: State) -> State:
    return {"count": state.get("count", 0) + 1}


def padded(state: State, item: int, index: int) -> State:
    return {**branch_output(item), "text": os.urandom(state["bytes"] // 2).hex()}  # Random, or it would compress away.


def batch(state: State, items: list[int], index: int) -> Output:
    return {"n": total(map(branch_output, items))}


def fragile(state: State, item: int, index: int) -> Output:
    """Fails on one item in `every`, until the journal says that the fault is fixed."""
    if item % state["every"] == state["every"] - 1 and not journal.read("fixed"):
        raise ConnectionError(f"Item {item} was refused.")
    return branch_output(item)


def flaky(state: State, item: int, index: int) -> Output:
    if item % 2 and current_job.attempt == 1:
        raise ConnectionError(f"Item {item} was refused.")
    return branch_output(item)


def needle(state: State, item: int, index: int) -> Output:
    if item < state["first"]:
        raise LookupError(f"Item {item} is not the one.")
    return branch_output(item)


def slow_second_half(state: State, item: int, index: int) -> Output:
    return branch_work(item, 0.05 if item >= state["branches"] // 2 else 0)


def clocked(state: State, item: int, index: int) -> State:
    began = time.monotonic()
    return {**branch_work(item, state["sleep"]), "began": began, "ended": time.monotonic()}


async def racer(state: State, item: int, index: int) -> None:
    """Item 0 wins as soon as every branch has started. The others wait to be cancelled."""
    race = current_job.workflow_id
    journal.write(f"started-{race}", os.getppid())
    if item == 0:
        while len(journal.read(f"started-{race}")) < state["branches"]:
            await asyncio.sleep(0.01)
        journal.write(f"won-{race}")
        return
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        journal.write(f"cancelled-{race}")
        raise


FRAGILE = fan_out(fragile, max_attempts=1, fail_fast=False)
# For slow branches. It has a handler of its own, because a worker remembers how fast the standard one is.
SLEEPY = fan_out(clocked)


def double_item(state: State) -> Output:
    return branch_output(state["item"])


def pass_on(state: State) -> None:
    """The second step of a child."""


TWO_STEP_CHILDREN = (
    workflow("parent")
    .then(flows.plan)
    .for_each(
        "items",
        workflow("child").then(double_item).then(pass_on),
        "fan",
        reducer_class=flows.join,
        name="fan",
        stream_results=True,
    )
)
WAITS = [
    workflow("sleeper").sleep(86_400),
    workflow("listener").wait_for_event("never", timeout=86_400),
    workflow("asker").wait_for_approval("review"),
]

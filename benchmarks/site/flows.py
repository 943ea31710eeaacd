"""The standard run (a plan step, a fan-out and a join), through the public API."""

import asyncio
from collections.abc import Callable
from typing import Any

from benchmarks.measure import PATIENCE, Runner, branch_output, branch_work, check, total
from benchmarks.site.models import Credit
from django_queuety import workflow
from django_queuety.models import Workflow

State = dict[str, Any]
Output = dict[str, int]


def plan(state: State) -> State:
    return {"items": list(range(state["branches"]))}


def branch(state: State, item: int, index: int) -> Output:
    return branch_work(item, state["sleep"])


async def async_branch(state: State, item: int, index: int) -> Output:
    if state["sleep"]:
        await asyncio.sleep(state["sleep"])
    return branch_output(item)


def credit(state: State, item: int, index: int) -> Output:
    output = branch_output(item)
    Credit.objects.create(amount=output["n"])
    return output


def join(state: State, for_each: State) -> State:
    return {"total": total(result["output"] for result in for_each["results"])}


def fan_out(handler: Callable[..., Any] = branch, reducer: Callable[..., Any] | None = join, **options: Any) -> Any:
    planned = workflow(handler.__name__).then(plan)
    return planned.for_each("items", handler, result_key="fan", reducer_class=reducer, name="fan", **options)


PLAIN = fan_out()


def start(flow: Any, branches: int, sleep: float = 0, **state: object) -> Workflow:
    run: Workflow = flow.dispatch({"branches": branches, "sleep": sleep, **state})
    return run


def finish(run: Workflow, status: str = "completed") -> Workflow:
    run = run.wait(timeout=PATIENCE)
    check(f"The status of {run} ({run.error or 'no error'})", run.status, status)
    return run


def complete(flow: Any, branches: int, sleep: float = 0, **state: object) -> Workflow:
    return finish(start(flow, branches, sleep, **state))


def runner(flow: Any = PLAIN, **state: object) -> Runner:
    """Dispatch each run in its own transaction, then wait for each and read its sum from `run.state`."""

    def run_all(runs: int, branches: int, sleep: float) -> list[int]:
        started = [start(flow, branches, sleep, **state) for _ in range(runs)]
        return [finish(run).state["total"] for run in started]

    return run_all

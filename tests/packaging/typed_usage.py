"""A user's module, for mypy alone. Strict mode reports an unused `type: ignore`, so each marks a required error."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, TypedDict, assert_type

from django.contrib.auth.models import AnonymousUser, User
from django.utils.translation import gettext_lazy

from django_queuety import (
    FailureHandler,
    ForEachMode,
    ForEachOptions,
    ItemHandler,
    ItemUndo,
    Reducer,
    RetryAfter,
    StepHandler,
    StepOptions,
    StepUndo,
    WorkflowBuilder,
    approve_workflow,
    asend_event,
    current_job,
    register_type,
    reject_workflow,
    retry_workflow,
    send_event,
    wake_workflow,
    workflow,
)
from django_queuety.models import Job, Workflow
from django_queuety.testing import drain

State = dict[str, Any]


class Pages(TypedDict):
    pages: list[str]


class Plan:
    def config(self) -> StepOptions:
        return {"max_attempts": 3, "backoff": [1, 2.5, timedelta(minutes=1)]}

    def handle(self, state: State) -> Pages:
        return {"pages": []}


class Fetch:
    async def handle_item(self, state: Mapping[str, Any], url: str, position: int) -> str:
        assert_type(current_job.attempt, int)
        assert_type(current_job.cancelled, bool)
        assert_type(current_job.idempotency_key, str)
        raise RetryAfter(timedelta(seconds=1))


class Summary:
    def reduce(self, state: State, for_each: dict[str, Any]) -> dict[str, int]:
        return {"count": for_each["total"]}


class Alert:
    def handle(self, state: State, error: str) -> None: ...


class Unplan:
    def undo(self, state: State, output: Pages | None) -> None:
        assert_type(current_job.undoes_key, str | None)


class Forget:
    async def undo_item(self, state: Mapping[str, Any], url: str, position: int, output: str | None) -> None: ...


class ReturnsList:
    def handle(self, state: State) -> list[int]:
        return []


def publish(state: State) -> None: ...


async def notify(state: State) -> dict[str, bool]:
    return {"sent": True}


def measure(state: State, item: str, index: int) -> int:
    return len(item)


def unpublish(state: State, output: None) -> None: ...


async def unmeasure(state: State, item: str, index: int, output: int | None) -> None: ...


def index_as_text(state: State, item: str, index: str) -> None: ...


def correct() -> None:
    _kinds: tuple[StepHandler, ItemHandler, Reducer, FailureHandler] = (Plan(), Fetch(), Summary(), Alert())
    shared: ForEachOptions = {"concurrency": 5, "max_failures": "0.5%"}
    flow = (
        workflow("index", queue="web", retry_on=(OSError, KeyError))
        .then(Plan, timeout=timedelta(seconds=5), backoff="linear")
        .for_each("pages", Fetch, mode=ForEachMode.QUORUM, quorum=2, reducer_class=Summary, rate_limit="5/s")
        .for_each("pages", measure, mode="all", **shared)
        .parallel([Plan, publish, notify], fail_fast=False)
        .on_failure(Alert, max_attempts=1)
    )
    assert_type(flow, WorkflowBuilder)
    run = flow.dispatch({"site": 1}, idempotency_key=7, delay=1.5)
    assert_type(run.wait(timeout=60), Workflow)
    assert_type(retry_workflow(run.pk), Workflow)
    drain()


def correct_undos() -> None:
    _kinds: tuple[StepUndo, ItemUndo] = (Unplan(), Forget())
    flow = workflow("index", undo_on_failure=True).then(Plan, undo=Unplan).then(publish, undo=unpublish)
    run = flow.for_each("pages", Fetch, undo=Forget).for_each("pages", measure, undo=unmeasure).dispatch()
    assert_type(run.undo_status, str | None)


def correct_children(child: WorkflowBuilder, job: Job) -> None:
    flow = (
        workflow("parent")
        .then(child, input_keys=("site",))
        .parallel([child, child], output_keys=["pages"], fail_fast=False)
        .for_each("pages", child, input_keys=["site"], output_keys=["summary"], concurrency=10, reducer_class=Summary)
    )
    run = flow.dispatch()
    assert_type(run.parent, Workflow | None)
    assert_type(run.children.get(), Workflow)
    assert_type(job.child, Workflow | None)


def correct_waits(user: User | AnonymousUser) -> None:
    flow = (
        workflow("order")
        .sleep(timedelta(days=1))
        .sleep(until_key="due", name="until_due")
        .wait_for_event("paid", result_key="payment", timeout=600, on_timeout="until_due")
        .wait_for_approval("review", prompt=gettext_lazy("Ship it?"), show=["payment"], on_reject="paid")
    )
    run = flow.dispatch()
    assert_type(wake_workflow(run), Workflow)
    assert_type(send_event(run, "paid", {"cents": 5}, idempotency_key=7), bool)
    assert_type(approve_workflow(run, by=user, comment="Fine.", visit=4), Workflow)
    assert_type(reject_workflow(run.pk, by="ann"), Workflow)


async def correct_async(flow: WorkflowBuilder) -> None:
    run = await flow.adispatch()
    assert_type(await run.wait_async(), Workflow)
    assert_type(await asend_event(run, "paid"), bool)


def correct_values(header: str | None) -> None:
    register_type(complex, "complex", lambda number: [number.real, number.imag], lambda parts: complex(*parts))
    raise RetryAfter(header)


def wrong(flow: WorkflowBuilder) -> None:
    flow.then(Fetch)  # type: ignore[arg-type]
    flow.then(Plan())  # type: ignore[arg-type]
    flow.then(ReturnsList)  # type: ignore[arg-type]
    flow.then(measure)  # type: ignore[arg-type]
    flow.parallel([Plan, Summary])  # type: ignore[list-item]
    flow.for_each("pages", Plan)  # type: ignore[arg-type]
    flow.for_each("pages", index_as_text)  # type: ignore[arg-type]
    flow.for_each("pages", Fetch, reducer_class=Plan)  # type: ignore[arg-type]
    flow.for_each("pages", Fetch, mode="any")  # type: ignore[arg-type]
    flow.on_failure(Plan)  # type: ignore[arg-type]
    flow.on_failure(flow)  # type: ignore[arg-type]
    flow.then(Plan, undo=Forget)  # type: ignore[arg-type]
    flow.then(Plan, undo=unmeasure)  # type: ignore[arg-type]
    flow.for_each("pages", Fetch, undo=Unplan)  # type: ignore[arg-type]
    flow.parallel([Plan], undo=Unplan)  # type: ignore[call-arg]
    flow.then(flow, input_keys=[1])  # type: ignore[list-item]
    flow.sleep("5s")  # type: ignore[arg-type]
    flow.wait_for_event("paid", max_attempts=3)  # type: ignore[call-arg]
    flow.wait_for_approval("review", on_reject=publish)  # type: ignore[arg-type]
    send_event(flow, "paid")  # type: ignore[arg-type]
    approve_workflow(1, by=7)  # type: ignore[arg-type]
    flow.then(Plan, max_attempt=3)  # type: ignore[call-arg]
    flow.then(Plan, concurrency=3)  # type: ignore[call-arg]
    flow.then(Plan, max_attempts="3")  # type: ignore[arg-type]
    flow.then(Plan, backoff="quadratic")  # type: ignore[arg-type]
    flow.then(Plan, retry_on=[OSError()])  # type: ignore[list-item]
    workflow("index", timeout="5s")  # type: ignore[arg-type]
    register_type(complex, "complex", str.upper, complex)  # type: ignore[arg-type]
    flow.dispatch([1])  # type: ignore[arg-type]
    _config: StepOptions = {"retries": 3}  # type: ignore[typeddict-unknown-key]
    _ = current_job.attempts  # type: ignore[attr-defined]

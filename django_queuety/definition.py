"""A run's frozen definition.

It is stored as JSON, with the options of each place (workflow, step, `config()`) kept apart, so that a
retry can read `config()` again. `load_plan` resolves them and refuses what cannot go together.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from django_queuety import handlers
from django_queuety.exceptions import DefinitionError
from django_queuety.options import ForEachOptions, Layer, Options, ParallelOptions, StepOptions
from django_queuety.vocabulary import ForEachMode, Pool, StepKind

Document = dict[str, Any]

NEXT_STEP = "_next_step"
_ALL_ONLY = frozenset({"max_failures", "fail_fast"})
_SHARED = ("queue", "priority", "rate_limit", "rate_key", "fail_fast")


@dataclass(frozen=True)
class HandlerPlan:
    path: str
    is_async: bool
    options: Options


@dataclass(frozen=True)
class StepPlan:
    name: str
    kind: str
    handlers: tuple[HandlerPlan, ...]
    mode: str = ForEachMode.ALL.value
    quorum: int | None = None
    items_key: str = ""
    result_key: str = ""
    reducer: "StepPlan | None" = None

    @cached_property
    def options(self) -> Options:
        """For what concerns the whole step. The handlers of a `parallel` agree on those."""
        return self.handlers[0].options

    @cached_property
    def path(self) -> str:
        return self.handlers[0].path

    @cached_property
    def needed(self) -> int | None:
        """The successes that end a race. None for ALL, which is no race."""
        return None if self.mode == ForEachMode.ALL else self.quorum or 1

    def handler(self, index: int) -> HandlerPlan:
        return self.handlers[index if len(self.handlers) > 1 else 0]

    @cached_property
    def pool(self) -> str:
        if self.kind == StepKind.SIGNAL:
            return Pool.SIGNAL.value
        return (Pool.ASYNC if all(handler.is_async for handler in self.handlers) else Pool.THREAD).value

    @cached_property
    def atomic(self) -> bool:
        return any(handler.options.atomic for handler in self.handlers)

    @cached_property
    def may_prefetch(self) -> bool:
        """Whether claiming a job before there is a slot for it takes nothing from anyone."""
        return self.needed is None and self.options.concurrency is None and self.rate_key is None

    @cached_property
    def has_timeout(self) -> bool:
        return any(handler.options.timeout for handler in self.handlers)

    @cached_property
    def rate_key(self) -> str | None:
        return self.options.rate_key or (self.path if self.options.rate_limit else None)


# A receiver's own errors are only logged. These attempts are for reading the run.
DELIVERY = StepPlan(
    "signal", StepKind.SIGNAL.value, (HandlerPlan("", False, Options(max_attempts=10, fail_fast=False)),)
)


@dataclass(frozen=True, slots=True)
class Plan:
    steps: tuple[StepPlan, ...]
    on_failure: StepPlan | None
    positions: dict[str, int]
    names: str  # One on each line.

    def step(self, position: int, kind: str) -> StepPlan:
        """The plan of the `Step` row with this position and kind."""
        if kind == StepKind.ON_FAILURE:
            found = self.on_failure
        else:
            found = self.steps[position].reducer if kind == StepKind.REDUCER else self.steps[position]
        assert found is not None
        return found


def dump(document: Document) -> str:
    return json.dumps(document, separators=(",", ":"))


@lru_cache(maxsize=256)
def load_plan(text: str) -> Plan:
    document = json.loads(text)
    steps = tuple(resolve(step, document["options"]) for step in document["steps"])
    on_failure = document["on_failure"] and resolve(document["on_failure"], document["options"])
    positions = {step.name: position for position, step in enumerate(steps)}
    return Plan(steps, on_failure, positions, "\n".join(positions))


def handler_entries(document: Document) -> Iterator[tuple[Document, str]]:
    """Each handler's entry, with the kind of step that it serves."""
    for step in filter(None, [*document["steps"], document["on_failure"]]):
        for entry in step["handlers"]:
            yield entry, step["kind"]
        if step.get("reducer"):
            yield step["reducer"], StepKind.REDUCER


def reconfigure(text: str) -> str:
    """The definition with each `config()` read again. A handler that cannot be imported here keeps its last."""
    document = json.loads(text)
    for entry, kind in handler_entries(document):
        try:
            handler = handlers.load(entry["path"], kind)
        except Exception:
            continue
        entry.update(is_async=handler.is_async, config=handler.config())
    fresh = dump(document)
    load_plan(fresh)
    return fresh


def resolve(step: Document, inherited: Layer) -> StepPlan:
    kind, mode = step["kind"], step.get("mode", ForEachMode.ALL.value)
    where = f"Step {step['name']!r}"
    members = tuple(
        _resolve_handler(entry, kind, mode, inherited, step["options"], where) for entry in step["handlers"]
    )
    for name in _SHARED:
        if len({getattr(member.options, name) for member in members}) > 1:
            found = ", ".join(f"{member.path} has {getattr(member.options, name)!r}" for member in members)
            raise DefinitionError(f"{where}: its handlers must agree on {name}, but {found}. Set it on the step.")
    reducer = None
    if step.get("reducer"):
        placing = {name: getattr(members[0].options, name) for name in ("queue", "priority")}
        given = {name: value for name, value in step["options"].items() if name in placing}
        member = _resolve_handler(step["reducer"], StepKind.REDUCER, mode, inherited | placing, given, where)
        reducer = StepPlan(step["name"], StepKind.REDUCER.value, (member,), result_key=step["result_key"])
    keys = step.get("items_key", ""), step.get("result_key", "")
    return StepPlan(step["name"], kind, members, mode, step.get("quorum"), *keys, reducer)


def _resolve_handler(entry: Document, kind: str, mode: str, inherited: Layer, given: Layer, where: str) -> HandlerPlan:
    if kind == StepKind.FOR_EACH:
        allowed = ForEachOptions.__optional_keys__ - (frozenset() if mode == ForEachMode.ALL else _ALL_ONLY)
    else:
        allowed = (ParallelOptions if kind == StepKind.PARALLEL else StepOptions).__optional_keys__
    for layer, place in ((given, where), (entry["config"], f"{where}: {entry['path']}.config()")):
        for name in layer.keys() - allowed:
            if kind == StepKind.FOR_EACH:
                raise DefinitionError(f"{place}: {name} applies to mode 'all', not {mode!r}.")
            raise DefinitionError(f"{place}: {name} is an option of for_each, not of {kind}.")
    # A workflow's options are defaults for the steps that they fit.
    options = Options(**{name: inherited[name] for name in inherited.keys() & allowed} | entry["config"] | given)
    if options.atomic and entry["is_async"]:
        raise DefinitionError(f"{where}: atomic=True needs a def handler, and {entry['path']} is async def.")
    return HandlerPlan(entry["path"], entry["is_async"], options)

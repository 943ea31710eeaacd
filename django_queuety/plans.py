"""A run's stored definition, and reading it into a `Plan`.

It is stored as JSON, with the options of each place (workflow, step, `config()`) kept apart, so that a
retry can read `config()` again. `load_plan` resolves them and refuses what cannot go together.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from django_queuety import kinds
from django_queuety.conf import did_you_mean
from django_queuety.definition import handlers
from django_queuety.definition.options import MODE_ALL_OPTIONS, SHARED_OPTIONS, STEP_OPTIONS, Layer, Options
from django_queuety.definition.plan import ChildPlan, HandlerPlan, Plan, StepPlan
from django_queuety.exceptions import DefinitionError
from django_queuety.kinds import Kind, Role
from django_queuety.kinds.reducer import REDUCER
from django_queuety.kinds.undo import undo_kind
from django_queuety.text import summary_of
from django_queuety.vocabulary import ForEachMode

Document = dict[str, Any]

CHILDREN_AT_ONCE = 1000  # Unless the step sets `concurrency`.

# A step's document has these keys. Any others are settings of its kind.
_COMMON_KEYS = ("name", "kind", "options", "handlers", "reducer", "undo")
_PLACING = ("queue", "priority")
_NO_HANDLER: Document = {"path": "", "is_async": False, "config": {}}


def dump(document: Document) -> str:
    return json.dumps(document, separators=(",", ":"))


def load_plan(text: str) -> Plan:
    return _resolve_workflow(json.loads(text))


def _resolve_workflow(document: Document) -> Plan:
    is_awaited = document.get("is_awaited", False)
    awaits_children = is_awaited or _has_undo(document)
    steps = tuple(resolve(step, document["options"], awaits_children=awaits_children) for step in document["steps"])
    on_failure = document["on_failure"] and resolve(document["on_failure"], document["options"])
    plan = Plan(steps, on_failure, document.get("undo_on_failure", False), is_awaited)
    for step in steps:
        for setting, target in step.kind.jumps(step).items():
            if target is not None and target not in plan.positions:
                hint = did_you_mean(target, plan.positions)
                raise DefinitionError(f"Step {step.name!r}: {setting} names no step: {target!r}. {hint}")
    return plan


def _has_undo(document: Document) -> bool:
    steps = document["steps"]
    children = (entry["workflow"] for step in steps for entry in step["handlers"] if "workflow" in entry)
    return any(step.get("undo") for step in steps) or any(map(_has_undo, children))


@lru_cache(maxsize=256)
def read_plan(text: str) -> Plan:
    """The plan of a stored run. It never raises, so that a damaged run can still be failed, shown and deleted."""
    try:
        return load_plan(text)
    except Exception as error:
        return Plan((), None, unreadable=f"its stored definition cannot be read ({summary_of(error)}).")


def step_plan(plan: Plan, kind_name: str, position: int) -> StepPlan:
    """The plan of the `Step` row with this kind and position, or else a stand-in that says why there is none."""
    kind = kinds.named(kind_name)
    found = kind.find_plan(plan, position)
    if found is not None and found.kind is kind:
        return found
    why = plan.unreadable or f"its stored definition has no {kind_name!r} step at position {position}."
    return StepPlan("", kind, (HandlerPlan("", False, Options()),), unreadable=why)


def handler_entries(document: Document) -> Iterator[tuple[Document, Kind]]:
    """Each handler's entry, with the kind of step that it serves. Those of child workflows are among them."""
    for step in filter(None, [*document["steps"], document["on_failure"]]):
        kind = kinds.named(step["kind"])
        for entry in step["handlers"]:
            yield from handler_entries(entry["workflow"]) if "workflow" in entry else [(entry, kind)]
        if step.get("undo"):
            yield step["undo"], undo_kind(kind)
        if step.get("reducer"):
            yield step["reducer"], REDUCER


def reconfigure(text: str) -> str:
    """The definition with each `config()` read again. A handler that cannot be imported here keeps its last."""
    document = json.loads(text)
    for entry, kind in handler_entries(document):
        try:
            handler = handlers.load(entry["path"], kind.signature)
        except Exception:
            continue
        entry.update(is_async=handler.is_async, config=handler.config())
    fresh = dump(document)
    load_plan(fresh)
    return fresh


def resolve(step: Document, inherited: Layer, *, awaits_children: bool = False) -> StepPlan:
    """`inherited` holds the workflow's options. For `awaits_children`, see `Plan.is_awaited`."""
    name, kind = step["name"], kinds.named(step["kind"])
    if kind is kinds.UNKNOWN:
        raise DefinitionError(f"Step {name!r} is of the unknown kind {step['kind']!r}.")
    settings = {key: value for key, value in step.items() if key not in _COMMON_KEYS}
    members = tuple(
        _resolve_child(step, kind, entry, inherited, awaits_children)
        if "workflow" in entry
        else _resolve_handler(step, kind, entry, inherited, step["options"])
        for entry in step["handlers"] or [_NO_HANDLER]
    )
    for option in SHARED_OPTIONS:
        if len({getattr(member.options, option) for member in members}) > 1:
            found = ", ".join(f"{member.path} has {getattr(member.options, option)!r}" for member in members)
            raise DefinitionError(
                f"Step {name!r}: its handlers must agree on {option}, but {found}. Set it on the step."
            )
    plan = StepPlan(name, kind, members, settings)
    return replace(plan, reducer=_resolve_reducer(step, plan, inherited), undo=_resolve_undo(step, plan, inherited))


def _resolve_child(step: Document, kind: Kind, entry: Document, inherited: Layer, is_awaited: bool) -> HandlerPlan:
    """The step has no jobs, so the options of jobs do not fit it. A reducer still takes two of them."""
    unfit = STEP_OPTIONS.difference(_PLACING if step.get("reducer") else ())
    for name in step["options"].keys() & unfit:
        raise DefinitionError(
            f"Step {step['name']!r}: {name} does not apply to a workflow. Set it on the steps of {entry['path']!r}."
        )
    fitting = {"concurrency": CHILDREN_AT_ONCE} | {name: inherited[name] for name in inherited.keys() - unfit}
    document = entry["workflow"] | ({"is_awaited": True} if is_awaited else {})
    child = ChildPlan(entry["path"], dump(document), _resolve_workflow(document))
    return replace(_resolve_handler(step, kind, entry, fitting, step["options"]), child=child)


def _resolve_reducer(step: Document, plan: StepPlan, inherited: Layer) -> StepPlan | None:
    if not step.get("reducer"):
        return None
    taken = {name: getattr(plan.options, name) for name in _PLACING}
    member = _resolve_helper(step, REDUCER, step["reducer"], inherited, taken)
    return StepPlan(plan.name, REDUCER, (member,), {"result_key": plan.result_key})


def _resolve_undo(step: Document, plan: StepPlan, inherited: Layer) -> StepPlan | None:
    """A step of child runs has an undo if they are awaited. One undo that fails does not stop those beside it."""
    kind = undo_kind(plan.kind)
    if any(member.child and member.child.plan.awaits_handlers for member in plan.handlers):
        options = Options(concurrency=plan.options.concurrency, fail_fast=False)
        return StepPlan(plan.name, kind, (replace(plan.handler(0), options=options),))
    if not step.get("undo"):
        return None
    taken = {name: getattr(plan.options, name) for name in (*_PLACING, "rate_limit", "concurrency")}
    member = _resolve_helper(step, kind, step["undo"], inherited, taken | {"rate_key": plan.rate_key})
    return StepPlan(plan.name, kind, (replace(member, options=replace(member.options, fail_fast=False)),))


def _resolve_helper(step: Document, kind: Kind, entry: Document, inherited: Layer, taken: Layer) -> HandlerPlan:
    """A reducer or an undo has options of its own, apart from those that are `taken` from its step."""
    given = {name: value for name, value in step["options"].items() if name in taken}
    return _resolve_handler(step, kind, entry, inherited | taken, given)


def _resolve_handler(step: Document, kind: Kind, entry: Document, inherited: Layer, given: Layer) -> HandlerPlan:
    where, mode = f"Step {step['name']!r}", step.get("mode", ForEachMode.ALL)
    allowed = kind.options if mode == ForEachMode.ALL else kind.options - MODE_ALL_OPTIONS
    for layer, place in ((given, where), (entry["config"], f"{where}: {entry['path']}.config()")):
        for name in layer.keys() - allowed:
            if name in kind.options:
                raise DefinitionError(f"{place}: {name} applies to mode 'all', not {mode!r}.")
            owner = next(other.name for other in kinds.every() if name in other.options and other.role is Role.VISIT)
            raise DefinitionError(f"{place}: {name} is an option of {owner}, not of {kind.name}.")
    # A workflow's options are defaults for the steps that they fit.
    options = Options(**{name: inherited[name] for name in inherited.keys() & allowed} | entry["config"] | given)
    if options.atomic and entry["is_async"]:
        raise DefinitionError(f"{where}: atomic=True needs a def handler, and {entry['path']} is async def.")
    return HandlerPlan(entry["path"], entry["is_async"], options)

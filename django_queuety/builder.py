"""The workflow builder."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, Union, Unpack

from asgiref.sync import sync_to_async
from django.utils.functional import Promise

from django_queuety import api, plans
from django_queuety.definition.handler_paths import check_leads_to
from django_queuety.definition.handlers import (
    Aggregate,
    FailureHandler,
    Handler,
    ItemHandler,
    ItemUndo,
    Reducer,
    State,
    StepHandler,
    StepUndo,
    Update,
    examine,
)
from django_queuety.definition.options import (
    Duration,
    ForEachOptions,
    Layer,
    ParallelOptions,
    StepOptions,
    checked,
    clean,
    flag,
    label,
    labels,
    positive_duration,
    whole_number,
)
from django_queuety.definition.plan import NEXT_STEP
from django_queuety.exceptions import DefinitionError
from django_queuety.kinds import Kind
from django_queuety.kinds.approval import APPROVAL
from django_queuety.kinds.child import OWN_KEYS
from django_queuety.kinds.event import EVENT
from django_queuety.kinds.for_each import FOR_EACH
from django_queuety.kinds.on_failure import ON_FAILURE
from django_queuety.kinds.parallel import PARALLEL
from django_queuety.kinds.reducer import REDUCER
from django_queuety.kinds.sleep import SLEEP
from django_queuety.kinds.then import THEN
from django_queuety.kinds.undo import undo_kind
from django_queuety.plans import Document
from django_queuety.units import to_seconds
from django_queuety.vocabulary import ForEachMode

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

    from django_queuety.models import Workflow

_Step = type[StepHandler] | Callable[[State], Update]


_Branch = Union[_Step, "WorkflowBuilder"]
_Keys = Sequence[str] | None

MOST_NESTING = 10


def workflow(name: str, *, undo_on_failure: bool = False, **options: Unpack[ForEachOptions]) -> "WorkflowBuilder":
    """Start a definition. `options` are the defaults of its steps."""
    name = checked("A workflow's name", label, name)
    return WorkflowBuilder(
        name, clean(options, f"Workflow {name!r}"), checked("undo_on_failure", flag, undo_on_failure)
    )


@dataclass(frozen=True, eq=False, repr=False)
class WorkflowBuilder:
    """An immutable definition: each method returns a new one. Only dispatching touches the database."""

    name: str
    _options: Layer
    _undo_on_failure: bool = False
    _steps: tuple[Document, ...] = ()
    _on_failure: Document | None = None
    _handlers: tuple[Handler, ...] = ()  # Those of its child workflows too.
    _depth: int = 0  # The levels of child workflows below it.
    # The last definition made, beside the config() values that it was made from.
    _last: list[tuple[dict[str, Layer], str]] = field(default_factory=list, init=False)

    def __repr__(self) -> str:
        return f"<workflow {self.name!r}: {' -> '.join(step['name'] for step in self._steps)}>"

    def then(
        self,
        handler: _Branch,
        name: str | None = None,
        *,
        undo: type[StepUndo] | Callable[[State, Any], Any] | None = None,
        input_keys: _Keys = None,
        output_keys: _Keys = None,
        **options: Unpack[StepOptions],
    ) -> Self:
        """Add one job, or one child run. The dict that it returns is merged into the state."""
        keys = _child_keys([handler], input_keys, output_keys)
        return self._add(THEN, [handler], name, options, undo=undo, **keys)

    def parallel(
        self,
        handlers: Sequence[_Branch],
        name: str | None = None,
        *,
        input_keys: _Keys = None,
        output_keys: _Keys = None,
        **options: Unpack[ParallelOptions],
    ) -> Self:
        """Add one job for each handler, or one child run for each workflow. Their outputs merge in this order."""
        if not isinstance(handlers, list | tuple) or not handlers:
            raise DefinitionError("parallel() takes a list of one or more handlers.")
        if len({isinstance(handler, WorkflowBuilder) for handler in handlers}) > 1:
            raise DefinitionError("parallel() takes all handlers or all workflows. Put each handler in a workflow.")
        return self._add(PARALLEL, handlers, name, options, **_child_keys(handlers, input_keys, output_keys))

    def for_each(
        self,
        items_key: str,
        handler_class: Union[type[ItemHandler], Callable[[State, Any, int], Any], "WorkflowBuilder"],
        result_key: str | None = None,
        mode: ForEachMode | Literal["all", "first_success", "quorum"] = ForEachMode.ALL,
        quorum: int | None = None,
        reducer_class: type[Reducer] | Callable[[State, Aggregate], Update] | None = None,
        name: str | None = None,
        *,
        undo: type[ItemUndo] | Callable[[State, Any, int, Any], Any] | None = None,
        input_keys: _Keys = None,
        output_keys: _Keys = None,
        **options: Unpack[ForEachOptions],
    ) -> Self:
        """Add one job or child run for each item of `state[items_key]`. The aggregate goes to `state[result_key]`."""
        if not isinstance(items_key, str):
            raise DefinitionError(
                f"items_key must be a str, not {type(items_key).__name__}. "
                "Put the items in the state, and pass their key."
            )
        if mode not in list(ForEachMode):
            raise DefinitionError(f"mode must be a ForEachMode, 'all', 'first_success' or 'quorum', not {mode!r}.")
        if mode == ForEachMode.QUORUM:
            quorum = checked("With mode QUORUM, quorum", whole_number(1), quorum)
        elif quorum is not None:
            raise DefinitionError(f"quorum needs mode=ForEachMode.QUORUM, not {str(mode)!r}.")
        keys = _child_keys([handler_class], input_keys, output_keys)
        for taken in set(OWN_KEYS).intersection(input_keys or ()):
            raise DefinitionError(f"input_keys cannot name {taken!r}, which each child gets for its own item.")
        name = self._name_for(name, _member(handler_class, FOR_EACH).name)
        return self._add(
            FOR_EACH,
            [handler_class],
            name,
            options,
            reducer=reducer_class,
            undo=undo,
            items_key=checked("items_key", label, items_key),
            result_key=f"{name}_results" if result_key is None else _result_key(result_key),
            mode=str(mode),
            quorum=quorum,
            **keys,
        )

    def sleep(self, duration: Duration | None = None, *, until_key: str | None = None, name: str | None = None) -> Self:
        """Wait for `duration`, or until the datetime in `state[until_key]`."""
        if (duration is None) == (until_key is None):
            raise DefinitionError("sleep() takes a duration or an until_key, and not both.")
        if isinstance(duration, date):
            raise DefinitionError(
                "duration must be seconds or a timedelta. To sleep until a datetime, "
                "put it in the state and pass its key as until_key."
            )
        settings = {
            "duration": _optional("duration", to_seconds, duration),
            "until_key": _optional("until_key", label, until_key),
        }
        return self._add(SLEEP, [], name, {}, **settings)

    def wait_for_event(
        self,
        event: str,
        *,
        result_key: str | None = None,
        timeout: Duration | None = None,
        on_timeout: str | None = None,
        name: str | None = None,
    ) -> Self:
        """Wait for `send_event`. The payload goes to `state[result_key]`, by default the event's name."""
        event = checked("An event's name", label, event)
        waiting = _wait_settings(event if result_key is None else result_key, timeout, on_timeout)
        return self._add(EVENT, [], self._name_for(name, event), {}, event=event, **waiting)

    def wait_for_approval(
        self,
        name: str,
        *,
        prompt: "StrOrPromise" = "",
        show: Sequence[str] = (),
        permission: str | None = None,
        timeout: Duration | None = None,
        on_timeout: str | None = None,
        on_reject: str | None = None,
    ) -> Self:
        """Wait for a person. The decision goes to `state[name]`."""
        if not isinstance(prompt, str | Promise):
            raise DefinitionError(f"prompt must be a str, not {type(prompt).__name__}.")
        if permission is not None and not re.fullmatch(r"\w+\.\S+", checked("permission", label, permission)):
            raise DefinitionError(f"permission must look like 'app_label.codename', not {permission!r}.")
        return self._add(
            APPROVAL,
            [],
            name,
            {},
            prompt=str(prompt),
            show=checked("show", labels, show),
            permission=permission,
            on_reject=_optional("on_reject", _step_name, on_reject),
            **_wait_settings(checked("A step's name", label, name), timeout, on_timeout),
        )

    def on_failure(
        self, handler: type[FailureHandler] | Callable[[State, str], Any], **options: Unpack[StepOptions]
    ) -> Self:
        """Set the job that runs each time the run fails, once no branch is still running."""
        if self._on_failure:
            raise DefinitionError(f"Workflow {self.name!r} already has an on_failure handler.")
        found = examine(handler, ON_FAILURE.signature)
        step = _describe(ON_FAILURE, [_entry(found)], "on_failure", options)
        plans.resolve(step, {})
        return replace(self, _on_failure=step, _handlers=(*self._handlers, found))

    def dispatch(
        self,
        state: Mapping[str, Any] | None = None,
        *,
        idempotency_key: api.Key = None,
        unique_key: api.Key = None,
        delay: Duration | None = None,
    ) -> "Workflow":
        """Store a run inside the caller's transaction and return it, or the run that already holds the key."""
        return api.dispatch(self.name, self._freeze(), state, idempotency_key, unique_key, delay)

    async def adispatch(
        self,
        state: Mapping[str, Any] | None = None,
        *,
        idempotency_key: api.Key = None,
        unique_key: api.Key = None,
        delay: Duration | None = None,
    ) -> "Workflow":
        dispatch = sync_to_async(self.dispatch)
        run = await dispatch(state, idempotency_key=idempotency_key, unique_key=unique_key, delay=delay)
        await run.astate()
        return run

    def _add(
        self,
        kind: Kind,
        targets: Sequence[Any],
        name: str | None,
        given: Mapping[str, object],
        *,
        reducer: Any = None,
        undo: Any = None,
        **settings: object,
    ) -> Self:
        """Add a step with these handlers and options. `settings` are JSON data, and become its `plan.settings`."""
        members = [_member(target, kind) for target in targets]
        name = self._name_for(name, members[0].name if members else kind.name)
        step = _describe(kind, [member.entry for member in members], name, given) | settings
        handlers = [handler for member in members for handler in member.handlers]
        depth = max([self._depth, *(member.depth for member in members)])
        if depth > MOST_NESTING:
            raise DefinitionError(f"Step {name!r}: workflows nest at most {MOST_NESTING} deep.")
        if undo is not None and any(member.depth for member in members):
            raise DefinitionError(f"Step {name!r}: undo does not apply to a workflow. Give its own steps their undos.")
        for key, target, serves in (("reducer", reducer, REDUCER), ("undo", undo, undo_kind(kind))):
            if target is not None:
                handlers.append(examine(target, serves.signature))
                step[key] = _entry(handlers[-1])
        plans.resolve(step, {})
        return replace(self, _steps=(*self._steps, step), _handlers=(*self._handlers, *handlers), _depth=depth)

    def _document(self) -> Document:
        if not self._steps:
            raise DefinitionError(f"Workflow {self.name!r} has no steps.")
        document = {"options": self._options, "steps": self._steps, "on_failure": self._on_failure}
        return document | {"undo_on_failure": True} if self._undo_on_failure else document

    def _name_for(self, name: str | None, default: str) -> str:
        taken = {step["name"] for step in self._steps}
        if name is not None:
            if checked("A step's name", label, name) in taken:
                raise DefinitionError(f"Workflow {self.name!r} already has a step named {name!r}.")
            return label(name)
        base = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", default).lower()[:190]
        name, repeat = base, 1
        while name in taken:
            repeat += 1
            name = f"{base}_{repeat}"
        return name

    def _freeze(self) -> str:
        """The definition to store, with each `config()` as it reads now."""
        by_path = {handler.path: handler for handler in self._handlers}
        configs = {path: handler.config() for path, handler in by_path.items()}
        for known, text in self._last[:1]:
            if known == configs:
                return text
        for handler in self._handlers:
            check_leads_to(handler.path, handler.target)
        document = copy.deepcopy(self._document())
        for entry, _ in plans.handler_entries(document):
            entry["config"] = configs[entry["path"]]
        text = plans.dump(document)
        plans.load_plan(text)
        self._last[:] = [(configs, text)]
        return text


def _entry(handler: Handler) -> Document:
    return {"path": handler.path, "is_async": handler.is_async, "config": {}}


def _describe(kind: Kind, entries: list[Document], name: str, given: Mapping[str, object]) -> Document:
    return {"name": name, "kind": kind.name, "options": clean(given, f"Step {name!r}"), "handlers": entries}


class _Member(NamedTuple):
    """What runs the branches of a step: a handler, or a workflow."""

    name: str
    entry: Document
    handlers: tuple[Handler, ...]
    depth: int = 0  # The levels of child workflows that it adds.


def _member(target: Any, kind: Kind) -> _Member:
    if isinstance(target, WorkflowBuilder):
        entry = {"path": target.name, "is_async": False, "config": {}, "workflow": target._document()}
        return _Member(target.name, entry, target._handlers, target._depth + 1)
    handler = examine(target, kind.signature)
    return _Member(handler.name, _entry(handler), (handler,))


def _child_keys(targets: Sequence[Any], input_keys: _Keys, output_keys: _Keys) -> dict[str, Any]:
    given = {"input_keys": input_keys, "output_keys": output_keys}
    settings = {name: checked(name, labels, keys) for name, keys in given.items() if keys is not None}
    for name in (name for name, keys in settings.items() if NEXT_STEP in keys):
        raise DefinitionError(f"{name} cannot name {NEXT_STEP!r}, which is never stored.")
    for name in settings if not isinstance(targets[0], WorkflowBuilder) else ():
        raise DefinitionError(f"{name} applies only where a step is given a workflow in place of a handler.")
    return settings


def _wait_settings(result_key: str, timeout: Duration | None, on_timeout: str | None) -> dict[str, Any]:
    if on_timeout is not None and timeout is None:
        raise DefinitionError("on_timeout needs a timeout.")
    return {
        "result_key": _result_key(result_key),
        "timeout": _optional("timeout", positive_duration, timeout),
        "on_timeout": _optional("on_timeout", _step_name, on_timeout),
    }


def _step_name(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be the name of a step of this workflow")
    return label(value)


def _result_key(key: str) -> str:
    if key == NEXT_STEP:
        raise DefinitionError(f"result_key cannot be {key!r}, which is never stored.")
    return str(checked("result_key", label, key))


def _optional(name: str, check: Callable[[Any], Any], value: object) -> Any:
    return None if value is None else checked(name, check, value)

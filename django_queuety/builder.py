"""The workflow builder."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from asgiref.sync import sync_to_async

from django_queuety import api, plans
from django_queuety.definition.handler_paths import check_leads_to
from django_queuety.definition.handlers import (
    Aggregate,
    FailureHandler,
    Handler,
    ItemHandler,
    Reducer,
    State,
    StepHandler,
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
    label,
    whole_number,
)
from django_queuety.definition.plan import NEXT_STEP
from django_queuety.exceptions import DefinitionError
from django_queuety.kinds import Kind
from django_queuety.kinds.for_each import FOR_EACH
from django_queuety.kinds.on_failure import ON_FAILURE
from django_queuety.kinds.parallel import PARALLEL
from django_queuety.kinds.reducer import REDUCER
from django_queuety.kinds.then import THEN
from django_queuety.plans import Document
from django_queuety.vocabulary import ForEachMode

if TYPE_CHECKING:
    from django_queuety.models import Workflow

_Step = type[StepHandler] | Callable[[State], Update]


def workflow(name: str, **options: Unpack[ForEachOptions]) -> "WorkflowBuilder":
    """Start a definition. `options` are the defaults of its steps."""
    name = checked("A workflow's name", label, name)
    return WorkflowBuilder(name, clean(options, f"Workflow {name!r}"))


@dataclass(frozen=True, eq=False, repr=False)
class WorkflowBuilder:
    """An immutable definition: each method returns a new one. Only dispatching touches the database."""

    name: str
    _options: Layer
    _steps: tuple[Document, ...] = ()
    _on_failure: Document | None = None
    _handlers: tuple[Handler, ...] = ()
    # The last definition made, beside the config() values that it was made from.
    _last: list[tuple[dict[str, Layer], str]] = field(default_factory=list, init=False)

    def __repr__(self) -> str:
        return f"<workflow {self.name!r}: {' -> '.join(step['name'] for step in self._steps)}>"

    def then(self, handler: _Step, name: str | None = None, **options: Unpack[StepOptions]) -> Self:
        """Add one job. The dict that it returns is merged into the state."""
        return self._add(THEN, [handler], name, options)

    def parallel(self, handlers: Sequence[_Step], name: str | None = None, **options: Unpack[ParallelOptions]) -> Self:
        """Add one job for each handler. All must succeed, and their outputs merge in this order."""
        if not isinstance(handlers, list | tuple) or not handlers:
            raise DefinitionError("parallel() takes a list of one or more handlers.")
        return self._add(PARALLEL, handlers, name, options)

    def for_each(
        self,
        items_key: str,
        handler_class: type[ItemHandler] | Callable[[State, Any, int], Any],
        result_key: str | None = None,
        mode: ForEachMode | Literal["all", "first_success", "quorum"] = ForEachMode.ALL,
        quorum: int | None = None,
        reducer_class: type[Reducer] | Callable[[State, Aggregate], Update] | None = None,
        name: str | None = None,
        **options: Unpack[ForEachOptions],
    ) -> Self:
        """Add one job for each item of `state[items_key]`. The aggregate goes to `state[result_key]`."""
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
        if result_key == NEXT_STEP:
            raise DefinitionError(f"result_key cannot be {result_key!r}, which is never stored.")
        name = self._name_for(name, examine(handler_class, FOR_EACH.signature).name)
        return self._add(
            FOR_EACH,
            [handler_class],
            name,
            options,
            reducer_class,
            items_key=checked("items_key", label, items_key),
            result_key=f"{name}_results" if result_key is None else checked("result_key", label, result_key),
            mode=str(mode),
            quorum=quorum,
        )

    def on_failure(
        self, handler: type[FailureHandler] | Callable[[State, str], Any], **options: Unpack[StepOptions]
    ) -> Self:
        """Set the job that runs each time the run fails, once no branch is still running."""
        if self._on_failure:
            raise DefinitionError(f"Workflow {self.name!r} already has an on_failure handler.")
        found = examine(handler, ON_FAILURE.signature)
        step = _describe(ON_FAILURE, [found], "on_failure", options)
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
        reducer: Any = None,
        **settings: object,
    ) -> Self:
        """Add a step with these handlers and options. `settings` are JSON data, and become its `plan.settings`."""
        found = [examine(target, kind.signature) for target in targets]
        name = self._name_for(name, found[0].name if found else kind.name)
        step = _describe(kind, found, name, given) | settings
        if reducer is not None:
            found.append(examine(reducer, REDUCER.signature))
            step["reducer"] = _entry(found[-1])
        plans.resolve(step, {})
        return replace(self, _steps=(*self._steps, step), _handlers=(*self._handlers, *found))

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
        if not self._steps:
            raise DefinitionError(f"Workflow {self.name!r} has no steps.")
        for handler in self._handlers:
            check_leads_to(handler.path, handler.target)
        document = copy.deepcopy({"options": self._options, "steps": self._steps, "on_failure": self._on_failure})
        for entry, _ in plans.handler_entries(document):
            entry["config"] = configs[entry["path"]]
        text = plans.dump(document)
        plans.load_plan(text)
        self._last[:] = [(configs, text)]
        return text


def _entry(handler: Handler) -> Document:
    return {"path": handler.path, "is_async": handler.is_async, "config": {}}


def _describe(kind: Kind, found: list[Handler], name: str, given: Mapping[str, object]) -> Document:
    layer = clean(given, f"Step {name!r}")
    return {"name": name, "kind": kind.name, "options": layer, "handlers": [_entry(handler) for handler in found]}

"""A step's handlers, their arguments, and the stored form of what they return."""

import importlib
import json
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from django_queuety import aggregates, codec, handlers
from django_queuety.conf import did_you_mean
from django_queuety.definition import NEXT_STEP
from django_queuety.engine.messages import Assignment
from django_queuety.exceptions import DefinitionError, SerializationError
from django_queuety.handlers import Handler
from django_queuety.runner.delivery import deliver
from django_queuety.runner.failures import Unimportable
from django_queuety.vocabulary import StepKind

_FOR_EACH = StepKind.FOR_EACH.value
_DELIVERY = Handler(deliver, "", None, False)


class Work:
    """An assignment, and what one process has prepared for it."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.kind = assignment.plan.kind
        self.shares_state = self.kind in (StepKind.FOR_EACH, StepKind.PARALLEL)
        self._handlers: dict[str, Handler] = {"": _DELIVERY}
        self._shared_state: Any = None
        self._lock = threading.Lock()

    def is_prepared(self, path: str) -> bool:
        """Whether `prepare` and `arguments` will neither import nor query."""
        return self._shared_state is not None and path in self._handlers

    def prepare(self, path: str) -> Handler:
        handler = self._handlers.get(path)
        if handler is None:
            try:
                handler = self._handlers[path] = handlers.load(path, self.kind)
            except (Exception, SystemExit) as error:
                importlib.invalidate_caches()  # A deploy may yet add the file.
                raise Unimportable(path) from error
        if self._shared_state is None and self.shares_state:
            with self._lock:
                if self._shared_state is None:
                    self._shared_state = codec.freeze(aggregates.decode_state(self.assignment.state))
        return handler

    def arguments(self, index: int, item: str) -> tuple[Any, ...]:
        assignment = self.assignment
        if self.kind == _FOR_EACH:
            return self._shared_state, codec.decode(item), index
        if self.kind == StepKind.PARALLEL:
            return (self._shared_state,)
        if self.kind == StepKind.SIGNAL:
            return assignment, index
        if self.kind == StepKind.ON_FAILURE:
            failure = json.loads(assignment.argument)
            return aggregates.decode_state(assignment.state, (assignment.workflow_id, failure["number"])), failure[
                "error"
            ]
        state = aggregates.decode_state(assignment.state)
        return (state, state[assignment.plan.result_key]) if self.kind == StepKind.REDUCER else (state,)

    def store(self, value: object) -> str:
        """A branch's value as it is; for other handlers, the entries to merge into the state."""
        if self.kind == _FOR_EACH:
            return codec.encode(value, "output")
        if value is None or self.kind in (StepKind.ON_FAILURE, StepKind.SIGNAL):
            return ""
        if not isinstance(value, Mapping):
            raise SerializationError(
                f"The output must be a dict, not {type(value).__name__}: it is merged into the state. "
                "None changes nothing."
            )
        update = dict(value.items())
        if (target := update.pop(NEXT_STEP, None)) is not None:
            update[NEXT_STEP] = self._check_jump(target)
        kept = self._unchanged_aggregates(update)
        entries = codec.encode_state(update | dict.fromkeys(kept), "output")
        entries |= {codec.encode(key): reference for key, reference in kept.items()}
        state = self.assignment.state
        codec.check_size(state | entries)
        if self.kind != StepKind.PARALLEL:  # There, an unchanged value still overrides an earlier handler's.
            entries = {key: text for key, text in entries.items() if state.get(key) != text}
        return codec.join_state(entries)

    def _check_jump(self, target: object) -> str:
        if self.kind == StepKind.PARALLEL:
            raise DefinitionError(f"A parallel handler cannot return {NEXT_STEP!r}.")
        names = self.assignment.step_names.split("\n")
        if not isinstance(target, str) or target not in names:
            raise DefinitionError(f"{NEXT_STEP} names no step: {target!r:.200}. {did_you_mean(target, names)}")
        return target

    def _unchanged_aggregates(self, update: dict[Any, Any]) -> dict[Any, str]:
        """The keys whose value equals an aggregate that the state holds, with its stored text."""
        references = [text for text in self.assignment.state.values() if aggregates.is_aggregate(text)]
        original = cache(aggregates.decode)  # Read again, because the handler may have changed its copy.
        return {
            key: reference
            for key, value in update.items()
            if references and isinstance(value, dict) and "results" in value and "winner" in value
            for reference in references
            if value == original(reference)
        }

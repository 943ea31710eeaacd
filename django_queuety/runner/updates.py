"""From the dict that a handler returns to the stored entries that are merged into the state."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from django_queuety import codec
from django_queuety.codec import Entries, aggregates
from django_queuety.conf import did_you_mean
from django_queuety.definition.plan import NEXT_STEP
from django_queuety.engine.messages import Assignment
from django_queuety.exceptions import DefinitionError, SerializationError


def store_update(assignment: Assignment, value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, Mapping):
        raise SerializationError(
            f"The output must be a dict, not {type(value).__name__}: it is merged into the state. None changes nothing."
        )
    state = assignment.state
    update = _with_known_keys(state, value)
    if (target := update.pop(NEXT_STEP, None)) is not None:
        update[NEXT_STEP] = _check_jump(assignment, target)
    kept = _unchanged_aggregates(state, update)
    entries = codec.encode_state(update | dict.fromkeys(kept), "output")
    entries |= {codec.encode(key): reference for key, reference in kept.items()}
    codec.check_size(state | entries)
    # Among several branches, an unchanged value still overrides an earlier branch's. An undo is given the whole dict.
    if not assignment.plan.kind.fans_out and not assignment.plan.undo:
        entries = {key: text for key, text in entries.items() if state.get(key) != text}
    return codec.join_state(entries)


def _with_known_keys(state: Entries, update: Mapping[Any, Any]) -> dict[Any, Any]:
    """Keys such as 1, 1.0 and True are one key to a dict, but are stored apart. As in a dict, the state's own stays."""
    if all(type(key) is str for key in update):
        return dict(update.items())
    known = {key: key for key in map(codec.decode, state)}
    return {known.get(key, key): value for key, value in update.items()}


def _check_jump(assignment: Assignment, target: object) -> str:
    if assignment.plan.kind.fans_out:
        raise DefinitionError(f"A {assignment.plan.kind.name} handler cannot return {NEXT_STEP!r}.")
    names = assignment.step_names.split("\n")
    if not isinstance(target, str) or target not in names:
        raise DefinitionError(f"{NEXT_STEP} names no step: {target!r:.200}. {did_you_mean(target, names)}")
    return target


def _unchanged_aggregates(state: Entries, update: dict[Any, Any]) -> dict[Any, str]:
    """The keys whose value equals an aggregate that the state holds, with its stored text."""
    references = [text for text in state.values() if aggregates.is_aggregate(text)]
    original = cache(codec.decode)  # It is read again, because the handler may have changed its copy.
    return {
        key: reference
        for key, value in update.items()
        if references and isinstance(value, dict) and "results" in value and "winner" in value
        for reference in references
        if value == original(reference)
    }

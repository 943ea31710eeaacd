"""The context variables as the project's start-up left them. Every job begins with its own copy."""

import copy
import decimal
from concurrent.futures import Executor
from contextvars import Context, ContextVar, copy_context
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from django.core.cache import caches

from django_queuety import compat


class StartContext:
    """It serves the thread that made it, because an asgiref `Local` is visible to one thread at a time."""

    def __init__(self, context: Context) -> None:
        self._shared = Context()
        self._mutable: list[tuple[ContextVar[Any], object]] = []
        for variable, value in context.items():
            own = _copy(value)
            if _is_default_decimal_context(value):  # Python makes one when it is needed, and most jobs need none.
                continue
            if own is value or _is_local_of_constants(value):
                self._shared.run(variable.set, own)
            else:
                self._mutable.append((variable, own))

    def new(self) -> Context:
        context = self._shared.copy()
        for variable, value in self._mutable:
            context.run(variable.set, _copy(value))
        return context

    def send_sync_calls_to(self, executor: Executor) -> None:
        """Have `sync_to_async` use `executor` in the contexts that are made from now on."""
        variable, value = compat.thread_sensitive_setting(executor)
        self._shared.run(variable.set, value)


_remembered = StartContext(Context())


def remember() -> None:
    """Call it when start-up has ended."""
    global _remembered
    context = copy_context()
    context.run(_forget_caches)
    _remembered = StartContext(context)


def for_this_thread() -> StartContext:
    return StartContext(_remembered.new())


def send_sync_calls_to(executor: Executor) -> None:
    """As the method, for every thread that calls `for_this_thread` from now on."""
    _remembered.send_sync_calls_to(executor)


def _is_default_decimal_context(value: object) -> bool:
    return type(value) is decimal.Context and repr(value) == repr(decimal.DefaultContext)


def _is_local_of_constants(value: object) -> bool:
    """Setting an attribute of a `Local` makes a new value, so jobs can share one that holds nothing mutable."""
    attributes = compat.local_values(value)
    return attributes is not None and all(_copy(entry) is entry for entry in attributes.values())


def _forget_caches() -> None:
    """Django gives each thread cache clients of its own, because some cannot be shared."""
    for alias in caches:
        try:
            del caches[alias]
        except AttributeError:
            continue


def _copy(value: Any, depth: int = 4) -> Any:
    """A copy that a job may change. An object that does not say how to copy it, such as a client, is shared."""
    kind = type(value)
    if not depth:  # A container may hold itself.
        return value
    if (attributes := compat.local_values(value)) is not None:
        return compat.local_storage(_copy(attributes, depth))
    if kind is dict:
        return {key: _copy(entry, depth - 1) for key, entry in value.items()}
    if kind is list:
        return [_copy(entry, depth - 1) for entry in value]
    if kind in (set, bytearray, SimpleNamespace) or hasattr(kind, "__copy__") or is_dataclass(kind):
        try:
            return copy.copy(value)
        except Exception:  # Some classes define __copy__ only to refuse.
            return value
    return value

"""What a handler is, and how one is named and found again."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol, TypeAlias

from django.utils.module_loading import import_string

from django_queuety.exceptions import DefinitionError
from django_queuety.options import Layer, class_path, clean
from django_queuety.vocabulary import StepKind

# Both are dicts. Only Any lets a handler annotate them with a TypedDict of its own.
State: TypeAlias = Any
Aggregate: TypeAlias = Any
Update: TypeAlias = Mapping[str, Any] | Awaitable[Mapping[str, Any] | None] | None


class StepHandler(Protocol):
    """A class for `then` or `parallel`."""

    def handle(self, state: State, /) -> Update: ...


class ItemHandler(Protocol):
    """A class for `for_each`."""

    def handle_item(self, state: State, item: Any, index: int, /) -> Any: ...


class Reducer(Protocol):
    """A class for `for_each(reducer_class=...)`."""

    def reduce(self, state: State, for_each: Aggregate, /) -> Update: ...


class FailureHandler(Protocol):
    """A class for `on_failure`."""

    def handle(self, state: State, error: str, /) -> Any: ...


_CALLS: dict[str, tuple[str, tuple[str, ...]]] = {
    StepKind.THEN: ("handle", ("state",)),
    StepKind.PARALLEL: ("handle", ("state",)),
    StepKind.FOR_EACH: ("handle_item", ("state", "item", "index")),
    StepKind.REDUCER: ("reduce", ("state", "for_each")),
    StepKind.ON_FAILURE: ("handle", ("state", "error")),
}


@dataclass(frozen=True, slots=True)
class Handler:
    target: Any
    path: str
    method: str | None  # None for a function.
    is_async: bool

    def bind(self) -> Callable[..., Any]:
        """What to call for one job: a class gets a new instance each time."""
        return self.target if self.method is None else getattr(self.target(), self.method)  # type: ignore[no-any-return]

    def config(self) -> Layer:
        if self.method is None or not hasattr(self.target, "config"):
            return {}
        where = f"{self.path}.config()"
        try:
            values = self.target().config()
        except Exception as error:
            raise DefinitionError(f"{where} raised {type(error).__name__}: {error}") from error
        if not isinstance(values, Mapping):
            raise DefinitionError(f"{where} must return a dict of options, not {type(values).__name__}.")
        return clean(values, where)

    def check_importable(self) -> None:
        module, _, name = self.path.rpartition(".")
        found = getattr(sys.modules.get(module), name, None)
        if found is None:
            raise DefinitionError(f"A worker could not import {self.path}: its module has no such name.")
        if found is not self.target and inspect.unwrap(self.target, stop=lambda inner: inner is found) is found:
            raise DefinitionError(
                f"A worker would import {self.path} without its wrapper. Decorate it where it is defined."
            )


def examine(target: Any, kind: str) -> Handler:
    """Check that `target` can be the handler of this kind of step."""
    method, arguments = _CALLS[kind]
    call = f"{method}({', '.join(arguments)})"
    if not (inspect.isclass(target) or inspect.isfunction(inspect.unwrap(target))) or inspect.ismethod(target):
        raise DefinitionError(
            f"A handler is a module-level class with {call}, or a module-level function; "
            f"got a {type(target).__name__} object. Pass the class or function itself, without calling it."
        )
    path = class_path(target)
    if not target.__qualname__.isidentifier():
        raise DefinitionError(f"{path} is not at module level, so a worker could not import it.")
    if target.__module__ == "__main__":
        raise DefinitionError(f"A worker could not import {path}. Move it from the script or shell to a module.")
    if not inspect.isclass(target):
        _check_call(target, arguments, f"{path} must take ({', '.join(arguments)})")
        return Handler(target, path, None, inspect.iscoroutinefunction(target))
    function = getattr(target, method, None)
    if not callable(function):
        raise DefinitionError(f"{path} has no method {call}.")
    _check_call(target, (), f"{path} must be constructible with no arguments")
    unbound = inspect.isfunction(inspect.getattr_static(target, method))
    _check_call(function, ("self", *arguments) if unbound else arguments, f"{path}.{call} has other parameters")
    return Handler(target, path, method, inspect.iscoroutinefunction(function))


def load(path: str, kind: str) -> Handler:
    target = import_string(path)
    if callable(target) and not inspect.isclass(target) and not inspect.isfunction(target):
        # A builder refuses such an object because it has no path. This one has: a test's mock, for instance.
        return Handler(target, path, None, inspect.iscoroutinefunction(target))
    return _examine_once(target, kind)


_examine_once = lru_cache(maxsize=1024)(examine)


def _check_call(function: Callable[..., Any], arguments: tuple[str, ...], complaint: str) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise DefinitionError(f"{class_path(function)} is a generator. A handler returns its result.")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        raise DefinitionError(f"{complaint}: {error}.") from None

"""What a handler is, and how one is checked and called."""

import inspect
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from asgiref.sync import AsyncToSync, SyncToAsync, iscoroutinefunction
from django.utils.module_loading import import_string

from django_queuety.definition.handler_paths import is_mock, names_a_class, own_path, path_of, without_task
from django_queuety.definition.options import Layer, clean
from django_queuety.exceptions import DefinitionError
from django_queuety.text import class_path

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


class StepUndo(Protocol):
    """A class for `then(undo=...)`."""

    def undo(self, state: State, output: Any, /) -> Any: ...


class ItemUndo(Protocol):
    """A class for `for_each(undo=...)`."""

    def undo_item(self, state: State, item: Any, index: int, output: Any, /) -> Any: ...


class Signature(NamedTuple):
    """How a kind of step calls its handlers."""

    method: str  # Of a handler that is a class.
    parameters: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Handler:
    target: Any
    path: str
    method: str | None  # None for a function.
    is_async: bool

    @property
    def name(self) -> str:
        """What a step is called after."""
        return str(self.target.__name__) if own_path(self.target) == self.path else self.path.rpartition(".")[2]

    def bind(self) -> Callable[..., Any]:
        """What to call for one job: a class gets a new instance each time."""
        return self.target if self.method is None else getattr(self.target(), self.method)  # type: ignore[no-any-return]

    def config(self) -> Layer:
        if self.method is None or is_mock(self.target) or not hasattr(self.target, "config"):
            return {}
        where = f"{self.path}.config()"
        try:
            values = self.target().config()
        except Exception as error:
            raise DefinitionError(f"{where} raised {type(error).__name__}: {error}") from error
        if not isinstance(values, Mapping):
            raise DefinitionError(f"{where} must return a dict of options, not {type(values).__name__}.")
        return clean(values, where)


def examine(target: Any, signature: Signature) -> Handler:
    """Check that `target` can be called in this way."""
    method, arguments = signature
    if not _is_class_or_function(target):
        raise DefinitionError(
            f"A handler is a module-level class with {method}({', '.join(arguments)}), or a module-level function; "
            f"got a {type(target).__name__} object. {_advice_for(target)}"
        )
    path = path_of(target)
    if path is None:
        name = class_path(target) if hasattr(target, "__qualname__") else f"This {type(target).__name__} object"
        raise DefinitionError(f"{name} is not at module level, so a worker could not import it.")
    if path.startswith("__main__."):
        raise DefinitionError(f"A worker could not import {path}. Move it from the script or shell to a module.")
    return _examine_at(path, target, signature)


def load(path: str, signature: Signature) -> Handler:
    """The handler that is at this path now."""
    target = without_task(import_string(path), path)
    if is_mock(target) or not isinstance(target, Hashable):
        return _examine_at(path, target, signature)
    return _examine_once(path, target, signature, getattr(target, signature.method, None))


@lru_cache(maxsize=1024)
def _examine_once(path: str, target: Any, signature: Signature, current_method: object) -> Handler:
    """The method is part of the cache's key, because a test may patch it."""
    return _examine_at(path, target, signature)


def _is_class_or_function(target: Any) -> bool:
    """A decorated function counts, and so does a mock."""
    if not callable(target) or inspect.ismethod(target):
        return False
    if is_mock(target) or inspect.isclass(target) or isinstance(target, AsyncToSync):
        return True
    return inspect.isfunction(inspect.unwrap(target))


def _advice_for(target: object) -> str:
    if isinstance(target, partial):
        return "A run cannot store its arguments. Put them in the state, or write a function that passes them."
    if inspect.isfunction(getattr(target, "func", None)):
        return "Pass its function, which is its attribute 'func'."
    if callable(target) and not inspect.ismethod(target):
        return "Pass the class or function itself, or write a function that calls this object."
    return "Pass the class or function itself, without calling it."


def _examine_at(path: str, target: Any, signature: Signature) -> Handler:
    method, arguments = signature
    call = f"{method}({', '.join(arguments)})"
    if is_mock(target):
        return _mock_handler(path, target, method)
    if not inspect.isclass(target):
        _check_call(target, arguments, path, f"must take ({', '.join(arguments)})")
        return Handler(target, path, None, _is_async(target))
    function = getattr(target, method, None)
    if not callable(function):
        raise DefinitionError(f"{path} has no method {call}.")
    _check_call(target, (), path, "must be constructible with no arguments")
    unbound = inspect.isfunction(inspect.getattr_static(target, method))
    _check_call(function, ("self", *arguments) if unbound else arguments, f"{path}.{call}", "has other parameters")
    return Handler(target, path, method, _is_async(function))


def _mock_handler(path: str, mock: Any, method: str) -> Handler:
    """A mock stands for a class if what it returns was given the method, or is a blank mock in a class's place."""
    instance = mock.return_value
    if method in dir(instance) or (is_mock(instance) and names_a_class(path)):
        return Handler(mock, path, method, _is_async(getattr(instance, method)))
    return Handler(mock, path, None, _is_async(mock))


def _is_async(function: object) -> bool:
    """A mock that copies a function's attributes passes for async whether it is or not."""
    return hasattr(function, "assert_awaited") if is_mock(function) else iscoroutinefunction(function)


def _check_call(function: Any, arguments: tuple[str, ...], name: str, complaint: str) -> None:
    if is_mock(function):
        return
    if isinstance(function, SyncToAsync):
        function = function.func
    elif isinstance(function, AsyncToSync):
        function = function.awaitable
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise DefinitionError(f"{name} is a generator. A handler returns its result.")
    if hasattr(function, "cache_parameters"):
        raise DefinitionError(
            f"{name} is cached, but the state is a dict, which a cache cannot hash. Cache a function that it calls."
        )
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        raise DefinitionError(f"{name} {complaint}: {error}.") from None
    except ValueError:
        pass  # Python cannot tell the parameters of some callables that are written in C.

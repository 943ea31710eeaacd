"""A run stores each handler's import path. This finds that path, and checks that it leads back to the handler.

A module's name can hold something other than the handler that a workflow was given. After a reload or a test's patch
that is harmless. If the module itself gives the name twice, a worker would run the wrong code. The objects look alike
in both cases, so the module's source decides. It is read only when they differ, or when a handler has no name.
"""

import ast
import inspect
import sys
from typing import Any

from django_queuety.exceptions import DefinitionError
from django_queuety.text import class_path

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def is_mock(target: object) -> bool:
    """True also of the real function that `autospec` makes."""
    return hasattr(target, "assert_called_with")


def own_path(target: Any) -> str | None:
    """The module-level path that a function or class claims for itself."""
    if is_mock(target) or not getattr(target, "__qualname__", "").isidentifier():
        return None
    return class_path(target)


def path_of(target: object) -> str | None:
    """Its own path, or else the name under which a decorator or a test's patch has put it."""
    if path := own_path(target):
        return path
    holders = [
        f"{module_name}.{name}"
        for module_name, module in sys.modules.copy().items()
        if issubclass(type(module), type(sys)) and module_name != "__main__"
        # An ordinary look at a lazily loaded module would run it.
        for name, value in object.__getattribute__(module, "__dict__").copy().items()
        if value is target
    ]
    for statement in (_DEFINITIONS, ast.alias):
        for path in holders:
            if any(isinstance(binding, statement) for binding in _bindings(path)):
                return path
    return holders[0] if holders and is_mock(target) else None


def names_a_class(path: str) -> bool:
    """Whether the source has a class there, whatever has since taken its place."""
    return any(isinstance(binding, ast.ClassDef) for binding in _bindings(path))


def without_task(found: Any, path: str) -> Any:
    """A decorator such as Django's `@task` leaves an object under the function's name, with the function in `func`."""
    if inspect.isclass(found) or inspect.isfunction(found) or is_mock(found) or hasattr(found, "__wrapped__"):
        return found
    function = getattr(found, "func", None)
    return function if own_path(function) == path else found


def check_leads_to(path: str, target: Any) -> None:
    """Raise DefinitionError unless a worker that imports `path` gets `target`, or what rightly stands in for it."""
    module, _, name = path.rpartition(".")
    found = without_task(getattr(sys.modules.get(module), name, None), path)
    if found is None:
        raise DefinitionError(f"A worker could not import {path}: its module has no such name.")
    if found is target or is_mock(found) or is_mock(target) or _wraps(found, target):
        return
    if _wraps(target, found):
        raise DefinitionError(f"A worker would import {path} without its wrapper. Decorate it where it is defined.")
    if not callable(found):
        raise DefinitionError(
            f"A worker that imports {path} gets a {type(found).__name__} object, not the handler. "
            "Give the handler a name of its own."
        )
    bindings = _bindings(path)
    if len(bindings) > 1 or (own_path(found) == own_path(target) == path and not _is_reloaded(found, target, bindings)):
        raise DefinitionError(
            f"{path} is the name of more than one thing, and a worker would run only the last. "
            "Give each handler a name of its own. In place of making handlers in a loop, put what differs in the state."
        )


def _wraps(outer: Any, inner: Any) -> bool:
    return inspect.unwrap(outer, stop=lambda layer: layer is inner) is inner


def _is_reloaded(found: Any, target: Any, bindings: list[ast.AST]) -> bool:
    """Whether two handlers of one name come from one `def` or `class`, which ran again with its module."""
    if not any(isinstance(binding, _DEFINITIONS) for binding in bindings):
        return False
    if inspect.isclass(target):
        return all(class_path(base) != class_path(found) for base in target.__bases__)
    new, old = (getattr(inspect.unwrap(function), "__code__", None) for function in (found, target))
    return new is not None and old is not None and new is not old and new.co_qualname == old.co_qualname


def _bindings(path: str) -> list[ast.AST]:
    """What gives the name a value as its module runs. It is empty if there is no source to read."""
    module, _, name = path.rpartition(".")
    try:
        return _bindings_under(ast.parse(inspect.getsource(sys.modules[module])), name)
    except (KeyError, OSError, SyntaxError, TypeError):
        return []


def _bindings_under(node: ast.AST, name: str) -> list[ast.AST]:
    def among(nodes: Any) -> list[ast.AST]:
        return [binding for child in nodes for binding in _bindings_under(child, name)]

    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [node] if node.name == name else []
        case ast.alias():
            return [node] if (node.asname or node.name) == name else []
        case ast.Name(ctx=ast.Store()):
            return [node] if node.id == name else []
        case ast.comprehension():  # Its variable is not the module's.
            return []
        case ast.If():  # Only one side runs.
            return max(among(node.body), among(node.orelse), key=len)
        case ast.For() | ast.While():  # The body may run again.
            return among(ast.iter_child_nodes(node)) * 2
    return among(ast.iter_child_nodes(node))

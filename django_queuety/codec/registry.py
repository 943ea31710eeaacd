"""The project's own types. A stored value holds only a type's name, so reading one never imports anything."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, TypeVar
from uuid import UUID

from django_queuety.definition.options import checked, label
from django_queuety.exceptions import DefinitionError
from django_queuety.text import class_path

_T = TypeVar("_T")

_BUILT_IN = (object, type(None), bool, int, float, str, bytes, list, dict, set, frozenset)
_STANDARD = (date, datetime, time, timedelta, Decimal, UUID)


@dataclass(frozen=True)
class Registration:
    cls: type
    name: str
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]


_by_class: dict[type, Registration] = {}
_by_name: dict[str, Registration] = {}


def register_type(cls: type[_T], name: str, encode: Callable[[_T], object], decode: Callable[[Any], _T]) -> None:
    """Make instances of `cls` storable. `encode` gives a storable value, from which `decode` makes the instance again.

    `name` is stored with each value, so keep it when the class moves. Call this in `AppConfig.ready()`, so that every
    process knows the type.
    """
    if not isinstance(cls, type):
        raise DefinitionError(f"register_type() takes a class first, not a {type(cls).__name__} object.")
    path, name = class_path(cls), checked("A stored type's name", label, name)
    if not callable(encode) or not callable(decode):
        raise DefinitionError(f"The encode and decode of {path} must be functions.")
    if cls in _BUILT_IN or cls in _STANDARD:
        raise DefinitionError(f"{cls.__name__} cannot be registered: that would change how other values are stored.")
    # Paths are compared, because a module that is reloaded registers a new class in place of its old one.
    if (holder := _by_name.get(name)) and class_path(holder.cls) != path:
        raise DefinitionError(f"{path} cannot be registered as {name!r}, the name of {class_path(holder.cls)}.")
    if (earlier := _by_class.get(cls)) and earlier.name != name:
        raise DefinitionError(f"{path} cannot be registered as {name!r}: it is already registered as {earlier.name!r}.")
    _by_class[cls] = _by_name[name] = Registration(cls, name, encode, decode)


def for_class(cls: type) -> Registration | None:
    """The registration of the class, or of its nearest base that has one."""
    if _by_class:
        for base in cls.__mro__:
            if base in _by_class:
                return _by_class[base]
    return None


def for_name(name: str) -> Registration | None:
    return _by_name.get(name)

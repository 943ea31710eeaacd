"""Check a value and write it as JSON, in one walk.

What JSON cannot hold is written as `{"$":tag,"v":payload}`. So is a user's dict with a "$" key,
which keeps the two apart. The text is ASCII with no raw whitespace outside strings.
"""

import json
import re
import sys
from base64 import b64encode
from collections.abc import (
    AsyncIterable,
    Generator,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from contextlib import closing, contextmanager, nullcontext
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from json.encoder import encode_basestring_ascii as quote
from math import isfinite
from pathlib import PurePath
from types import CoroutineType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.core.exceptions import SynchronousOnlyOperation
from django.db import Error, NotSupportedError, connections, transaction
from django.db.models import Model, QuerySet
from django.utils.asyncio import async_unsafe
from django.utils.datastructures import MultiValueDict
from django.utils.functional import Promise

from django_queuety import conf
from django_queuety.codec import registry
from django_queuety.codec.reading import decode
from django_queuety.exceptions import SerializationError
from django_queuety.text import class_path

_INT_BOUND = 10**4300
_SHORT_INTS = 1_100_000  # All other integers take 8 bytes or more in a list.
_BLOCK = 4096  # A list's elements are joined this many at a time, since each short str takes some 60 bytes.
_FETCH_ROWS = 500
# A JSON reader would join these two halves into one character.
_SURROGATE_PAIR = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")
_NUMPY_KINDS = {"b": bool, "i": int, "u": int, "f": float}
_HINTS: tuple[tuple[type, str], ...] = (
    (Model, "store its primary key"),
    (Enum, "store its value"),
    (MultiValueDict, "use its dict() or dict(value.lists())"),
    (Mapping, "use a dict"),
    (AsyncIterable, "collect it in a list with `async for`"),
    (Iterable, "use a list"),
)


class LazyList(Sequence[Any]):
    """A sequence that is stored as the list of its elements."""


class Refusal(Exception):
    """Collects the path to the value on its way out of the walk, so that a clean walk keeps none."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[object] = []

    def at(self, where: str) -> SerializationError:
        steps = [f"[{repr(key)[:80]}]" for key in reversed(self.path)]
        if len(steps) > 12:
            steps[8:-2] = ["..."]
        return SerializationError(f"Cannot store {where}{''.join(steps)}: {self.reason}.")


def too_large() -> Refusal:
    return Refusal(f"the stored size passes MAX_VALUE_BYTES ({conf.get().MAX_VALUE_BYTES:,})")


def _too_deep() -> Refusal:
    return Refusal(f"it is nested deeper than MAX_DEPTH ({conf.get().MAX_DEPTH}), or contains itself")


def encode(value: object, where: str = "the value") -> str:
    limits = conf.get()
    try:
        text = write(value, limits.MAX_DEPTH, limits.MAX_VALUE_BYTES)
        if len(text) > limits.MAX_VALUE_BYTES:
            raise too_large()
    except Refusal as refusal:
        raise refusal.at(where) from refusal.__cause__
    return text


def write(value: Any, depth: int, room: int, comma: str = ",") -> str:
    """`depth` and `room` are the levels and bytes left. `comma` parts the elements of this list alone."""
    kind = type(value)
    if kind is int:
        if -_INT_BOUND < value < _INT_BOUND:
            return repr(value)
        raise Refusal("the integer has more than 4,300 digits")
    if kind is str:
        if len(value) > room:
            raise too_large()
        if value.isascii() or not _SURROGATE_PAIR.search(value):
            return quote(value)
        return _tagged("str", _SURROGATE_PAIR.split(value))
    if kind is dict:
        return _write_dict(value, depth, room)
    if kind is list:
        return _write_list(value, depth, room, comma)
    if value is None:
        return "null"
    if kind is bool:
        return "true" if value else "false"
    if kind is float:
        if isfinite(value):
            return repr(value)
        raise Refusal(f"{value} is not a finite number")
    return _write_rare(value, depth, room, comma)


def write_key(key: object, depth: int, room: int) -> str:
    text = write(key, depth, room)
    if _is_unhashable(text):
        raise Refusal(f"a dict key must be a single value, such as a str or an int, not {type(key).__name__}")
    return text


def same_keys() -> Refusal:
    return Refusal("two of its keys would come back as one, as a Path and its str do")


def _is_unhashable(text: str) -> bool:
    """Whether this comes back as a list, a dict or a set, or as an instance that holds one."""
    if text.startswith('{"$":"registered"'):
        try:
            hash(decode(text))
        except (TypeError, SerializationError):
            return True
    return text.startswith(("[", "{}", '{"$":"dict"', '{"$":"set"')) or (text[0] == "{" and text[:5] != '{"$":')


def _write_list(values: Iterable[Any], depth: int, room: int, comma: str) -> str:
    if not depth:
        raise _too_deep()
    blocks: list[str] = []
    parts: list[str] = []
    try:
        for value in values:
            text = write(value, depth - 1, room)
            room -= len(text) + 1
            if room < 0:
                raise too_large()
            if len(parts) == _BLOCK:
                blocks.append(comma.join(parts))
                parts.clear()
            parts.append(text)
    except Refusal as refusal:
        refusal.path.append(len(blocks) * _BLOCK + len(parts))
        raise
    return f"[{comma.join(blocks + parts if blocks else parts)}]"


def _write_members(values: set[Any] | frozenset[Any] | tuple[Any, ...], depth: int, room: int) -> str:
    """A set, or a tuple in one. That stays a tuple, because a set could not hold it as a list."""
    if not depth:
        raise _too_deep()
    parts = []
    for value in values:
        if isinstance(value, tuple) and not registry.for_class(type(value)):
            text = _write_members(value, depth - 1, room)
        else:
            text = write(value, depth - 1, room)
        if _is_unhashable(text):
            raise Refusal(f"a {type(value).__name__} cannot be stored in a set")
        room -= len(text) + 1
        if room < 0:
            raise too_large()
        parts.append(text)
    if isinstance(values, tuple):
        return _tagged_list("tuple", parts)
    # A set's order differs between processes. Sorted, equal sets have equal text, and an unchanged one is seen as such.
    return _tagged_list("frozenset" if isinstance(values, frozenset) else "set", sorted(parts))


def _write_dict(values: Mapping[Any, Any], depth: int, room: int) -> str:
    if not depth:
        raise _too_deep()
    plain = True
    converted = False
    # The tab, which no stored text holds, stands for whichever mark the finished dict needs.
    parts = []
    for key, value in values.items():
        if type(key) is str and key.isascii():
            name = quote(key)
        else:
            name = write_key(key, depth - 1, room)
            converted = converted or type(key) not in (str, int)
            plain = plain and name[0] == '"' and name != '"$"'
        try:
            text = write(value, depth - 1, room)
        except Refusal as refusal:
            refusal.path.append(key)
            raise
        room -= len(name) + len(text) + 2
        if room < 0:
            raise too_large()
        parts.append(f"{name}\t{text}")
    if converted and len({part.partition("\t")[0] for part in parts}) < len(parts):
        raise same_keys()
    if plain and "$" not in values:
        return "{" + ",".join(parts).replace("\t", ":") + "}"
    return '{"$":"dict","v":[[' + "],[".join(parts).replace("\t", ",") + "]]}"


def _tagged(tag: str, payload: object) -> str:
    return json.dumps({"$": tag, "v": payload}, separators=(",", ":"))


def _tagged_list(tag: str, parts: list[str]) -> str:
    return f'{{"$":"{tag}","v":[{",".join(parts)}]}}'


def _write_rare(value: Any, depth: int, room: int, comma: str) -> str:
    if registration := registry.for_class(type(value)):
        return _write_registered(value, registration, depth, room)
    if isinstance(value, dict) and not isinstance(value, MultiValueDict):
        return _write_dict(value, depth, room)
    if isinstance(value, list | tuple):
        return _write_list(value, depth, room, comma)
    if text := _write_scalar(value, room):
        return text
    if isinstance(value, set | frozenset):
        return _write_members(value, depth, room)
    if isinstance(value, range) and value[min(room // 2, _SHORT_INTS + room // 8) :]:
        raise too_large()
    if isinstance(value, range | KeysView | ValuesView | ItemsView | LazyList):
        return _write_list(value, depth, room, comma)
    if isinstance(value, Generator):
        return _write_generator(value, depth, room, comma)
    if isinstance(value, QuerySet):
        return _write_queryset(value, depth, room, comma)
    raise _unstorable(value)


def _write_scalar(value: Any, room: int) -> str | None:
    """None if the value is no scalar. The tags are spelled out, because freezegun replaces the classes."""
    if isinstance(value, datetime | time):
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        if isinstance(value, datetime):
            return _tagged("datetime", [datetime.isoformat(value), zone, value.fold])
        return _tagged("time", [time.isoformat(value), zone, value.fold])
    if isinstance(value, date):
        return _tagged("date", value.isoformat())
    if isinstance(value, timedelta):
        return _tagged("timedelta", [value.days, value.seconds, value.microseconds])
    if isinstance(value, UUID):
        return _tagged("uuid", str(value))
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise Refusal(f"{value} is not a finite number")
        return _tagged("decimal", str(value))
    if isinstance(value, Promise | PurePath):
        value = str(value)
    # The base type's own conversion gives the plain value, whatever an enum or other subclass overrides.
    for kind, to_plain in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if issubclass(type(value), kind):
            return write(to_plain(value), 0, room)
    if isinstance(value, bytes | bytearray | memoryview):
        if len(value) > room:
            raise too_large()
        return _tagged("bytes", b64encode(bytes(value)).decode())
    numpy = sys.modules.get("numpy")  # A project that has not imported it has none of its values.
    if numpy and isinstance(value, numpy.generic) and value.dtype.kind in _NUMPY_KINDS:
        return write(_NUMPY_KINDS[value.dtype.kind](value), 0, room)
    return None


def _write_registered(value: object, registration: registry.Registration, depth: int, room: int) -> str:
    if not depth:
        raise _too_deep()
    try:
        encoded = registration.encode(value)
    except (Error, SynchronousOnlyOperation):
        raise  # These say nothing about the value, and the caller may try again.
    except Exception as error:
        raise Refusal(f"the encode of {registration.name!r} raised {type(error).__name__}: {error}") from error
    text = _tagged_list("registered", [write(registration.name, 0, room), write(encoded, depth - 1, room)])
    # A subclass may have more to it than its base's functions know of.
    if type(value) is not registration.cls and not _comes_back_as(type(value), text):
        raise Refusal(
            f"{class_path(type(value))} is a subclass of the registered {registration.name!r}, "
            "and would not come back as itself; give it a register_type() of its own"
        )
    return text


def _comes_back_as(kind: type, text: str) -> bool:
    try:
        return type(decode(text)) is kind
    except SerializationError:
        return False


@async_unsafe("A generator is stored from a thread. In async code, use adispatch().")
def _write_generator(values: Generator[Any, Any, Any], depth: int, room: int, comma: str) -> str:
    """A store that must leave the event loop starts again in a thread, so on the loop no generator may be begun."""
    with closing(values):
        return _write_list(values, depth, room, comma)


def _write_queryset(queryset: "QuerySet[Any]", depth: int, room: int, comma: str) -> str:
    if isinstance(queryset[:0], list):  # A slice is a list once the rows have been loaded.
        return _write_list(map(_key_or_row, queryset), depth, room, comma)
    rows: Any = _keys_only(queryset).iterator(_FETCH_ROWS)
    with _streaming(queryset.db), closing(rows):
        return _write_list(map(_key_or_row, rows), depth, room, comma)


@contextmanager
def _streaming(alias: str) -> Iterator[None]:
    """Inside this, `iterator()` fetches rows only as they are read."""
    connection = connections[alias]
    # A transaction pooler keeps a server-side cursor only inside a transaction.
    needs_transaction = connection.vendor == "postgresql" and transaction.get_autocommit(alias)
    # A job on SQLite fetches all rows at once, lest a slow loop hold a read lock. This loop never pauses.
    features, before = connection.features, connection.features.can_use_chunked_reads
    features.can_use_chunked_reads = type(features).can_use_chunked_reads
    try:
        with transaction.atomic(alias) if needs_transaction else nullcontext():
            yield
    finally:
        features.can_use_chunked_reads = before


def _keys_only(queryset: "QuerySet[Any]") -> "QuerySet[Any, Any]":
    """Where the rows would be model instances, select no more than is stored."""
    try:
        queryset.defer(None)  # Django refuses this after values(), values_list() or union().
    except (TypeError, NotSupportedError):
        return queryset
    return queryset.values_list("pk", flat=True)


def _key_or_row(row: object) -> object:
    return row.pk if isinstance(row, Model) else row


def _unstorable(value: object) -> Refusal:
    kind = type(value)
    if kind is CoroutineType:
        return Refusal("a coroutine is not a storable type; await it first")
    if is_dataclass(kind):
        hint = "use dataclasses.asdict(value)"
    elif hasattr(kind, "model_dump"):  # A pydantic model is iterable, but a list of it is no use.
        hint = "use its model_dump()"
    elif hasattr(kind, "tolist") and hasattr(kind, "__len__"):
        hint = "use its tolist()"
    else:
        hint = next((hint for base, hint in _HINTS if isinstance(value, base)), "convert it")
    name = class_path(kind).removeprefix("builtins.")
    return Refusal(f"{name} is not a storable type; {hint}, or add its class with register_type()")

"""Check a value and write it as JSON, in one walk.

What JSON cannot hold is written as `{"$":tag,"v":payload}`. So is a user's dict with a "$" key,
which keeps the two apart. The text is ASCII with no raw whitespace outside strings.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from json.encoder import encode_basestring_ascii as quote
from math import isfinite
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db.models import Model, QuerySet
from django.db.models.query import ModelIterable
from django.utils.datastructures import MultiValueDict
from django.utils.functional import Promise

from django_queuety import conf
from django_queuety.exceptions import SerializationError

_INT_BOUND = 10**4300
_SHORT_INTS = 1_100_000  # All other integers take 8 bytes or more in a list.
# A JSON reader would join these two halves into one character.
_SURROGATE_PAIR = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")
_HINTS: tuple[tuple[type | tuple[type, ...], str], ...] = (
    (Model, "store its primary key"),
    ((set, frozenset), "use a list"),
    ((bytes, bytearray), "decode it, or use base64"),
    (MultiValueDict, "use its dict() or dict(value.lists())"),
    (Mapping, "use a dict"),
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
        raise refusal.at(where) from None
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


def write_key(key: object) -> str:
    if isinstance(key, str | int | Promise) and not isinstance(key, bool):
        return write(key, 0, conf.get().MAX_VALUE_BYTES)
    raise Refusal(f"a dict key must be a str or an int, not {type(key).__name__}")


def _write_list(values: Iterable[Any], depth: int, room: int, comma: str) -> str:
    if not depth:
        raise _too_deep()
    parts: list[str] = []
    try:
        for value in values:
            text = write(value, depth - 1, room)
            room -= len(text) + 1
            if room < 0:
                raise too_large()
            parts.append(text)
    except Refusal as refusal:
        refusal.path.append(len(parts))
        raise
    return f"[{comma.join(parts)}]"


def _write_dict(values: Mapping[Any, Any], depth: int, room: int) -> str:
    if not depth:
        raise _too_deep()
    plain = True
    # The tab, which no stored text holds, stands for whichever mark the finished dict needs.
    parts = []
    for key, value in values.items():
        if type(key) is str and key.isascii():
            name = quote(key)
        else:
            name = write_key(key)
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
    if plain and "$" not in values:
        return "{" + ",".join(parts).replace("\t", ":") + "}"
    return '{"$":"dict","v":[[' + "],[".join(parts).replace("\t", ",") + "]]}"


def _tagged(tag: str, payload: object) -> str:
    return json.dumps({"$": tag, "v": payload}, separators=(",", ":"))


def _write_rare(value: Any, depth: int, room: int, comma: str) -> str:
    if isinstance(value, datetime | time):
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        base = datetime if isinstance(value, datetime) else time
        return _tagged(base.__name__, [base.isoformat(value), zone, value.fold])  # type: ignore[arg-type]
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
    if isinstance(value, Promise):
        value = str(value)
    # The base type's own conversion gives the plain value, whatever an enum or other subclass overrides.
    for kind, to_plain in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if issubclass(type(value), kind):
            return write(to_plain(value), depth, room)
    if isinstance(value, dict) and not isinstance(value, MultiValueDict):
        return _write_dict(value, depth, room)
    if isinstance(value, range) and value[min(room // 2, _SHORT_INTS + room // 8) :]:
        raise too_large()
    if isinstance(value, list | tuple | range | LazyList):
        return _write_list(value, depth, room, comma)
    if isinstance(value, QuerySet):
        return _write_list(_rows(value), depth, room, comma)
    hint = next((f"; {hint}" for kinds, hint in _HINTS if isinstance(value, kinds)), "")
    raise Refusal(f"{type(value).__name__} is not a storable type{hint}")


def _rows(queryset: "QuerySet[Any]") -> Iterable[Any]:
    if not issubclass(queryset._iterable_class, ModelIterable):
        return queryset
    if queryset._result_cache is not None or queryset.query.combinator:
        return (instance.pk for instance in queryset)
    return queryset.values_list("pk", flat=True)

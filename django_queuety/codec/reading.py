"""Read what `writing` wrote."""

import gc
from base64 import b64decode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from json import JSONDecoder
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db import Error

from django_queuety.codec import registry
from django_queuety.exceptions import SerializationError


def _moment(kind: type[datetime] | type[time], payload: list[Any]) -> datetime | time:
    text, zone, fold = payload
    value = kind.fromisoformat(text)
    return value.replace(tzinfo=ZoneInfo(zone) if zone else value.tzinfo, fold=fold)


def _registered(payload: list[Any]) -> object:
    name, encoded = payload
    registration = registry.for_name(name)
    if registration is None:
        raise SerializationError(
            f"Cannot read a stored {name!r}: this process has registered no type of that name. "
            "Call register_type() in AppConfig.ready(), and restart any process whose code is older."
        )
    try:
        return registration.decode(encoded)
    except Error:
        raise  # The database's trouble may pass, and says nothing about the value.
    except Exception as error:
        raise SerializationError(
            f"Cannot read a stored {name!r}: its decode raised {type(error).__name__}: {error}"
        ) from error


READERS: dict[str, Callable[[Any], object]] = {
    "dict": dict,
    "set": set,
    "frozenset": frozenset,
    "tuple": tuple,
    "str": "".join,
    "bytes": b64decode,
    "datetime": partial(_moment, datetime),
    "time": partial(_moment, time),
    "date": date.fromisoformat,
    "timedelta": lambda parts: timedelta(*parts),
    "decimal": Decimal,
    "uuid": UUID,
    "registered": _registered,
}
# Rows that were stored under freezegun may be tagged with the names of its classes.
READERS |= {"FakeDatetime": READERS["datetime"], "FakeDate": READERS["date"]}


def _untag(mapping: dict[str, Any]) -> object:
    if "$" not in mapping:
        return mapping
    reader = READERS.get(mapping["$"])
    if reader is None:
        raise SerializationError(f"Cannot read a stored {mapping['$']!r}. A newer django_queuety may have written it.")
    return reader(mapping["v"])


_LARGE = 20_000  # Characters.
_plain = JSONDecoder().raw_decode
_tagged = JSONDecoder(object_hook=_untag).raw_decode


def decode(text: str) -> Any:
    if '{"$":' in text:
        return _tagged(text)[0]
    if len(text) < _LARGE or not gc.isenabled():
        return _plain(text)[0]
    # The collector would walk the new containers again and again, and JSON makes no cycles. No other thread runs
    # while the decoder does, since it keeps the GIL.
    gc.disable()
    try:
        return _plain(text)[0]
    finally:
        gc.enable()

"""Read what `writing` wrote."""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from json import JSONDecoder
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo


def _moment(kind: type[datetime] | type[time], payload: list[Any]) -> datetime | time:
    text, zone, fold = payload
    value = kind.fromisoformat(text)
    return value.replace(tzinfo=ZoneInfo(zone) if zone else value.tzinfo, fold=fold)


_READERS: dict[str, Callable[[Any], object]] = {
    "dict": dict,
    "str": "".join,
    "datetime": partial(_moment, datetime),
    "time": partial(_moment, time),
    "date": date.fromisoformat,
    "timedelta": lambda parts: timedelta(*parts),
    "decimal": Decimal,
    "uuid": UUID,
}


def _untag(mapping: dict[str, Any]) -> object:
    return _READERS[mapping["$"]](mapping["v"]) if "$" in mapping else mapping


_plain = JSONDecoder().raw_decode
_tagged = JSONDecoder(object_hook=_untag).raw_decode


def decode(text: str) -> Any:
    return (_tagged if '{"$":' in text else _plain)(text)[0]

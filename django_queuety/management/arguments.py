"""Command-line values, read as people type them.

Each reader also takes its own result, because `call_command` passes keyword arguments unparsed.
"""

import re
from argparse import ArgumentTypeError
from datetime import timedelta

from django.utils.dateparse import parse_duration

from django_queuety.units import to_seconds

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "wk", "week", "weeks"), 604_800),
}
_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)(?:,?\s+)?", re.IGNORECASE)
_ISO_OR_CLOCK = re.compile(r"P.*\d[A-Z]|(\d+ days?, )?\d+:\d\d:\d\d(\.\d+)?")
_RUN = re.compile(r"(?:.*#)?\s*(\d{1,19}|\d{1,3}(?:,\d{3}){1,5})")


def count(value: object) -> int:
    text = str(value).strip()
    if not text.isdecimal() or len(text) > 9 or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number from 1, not {value!r}")
    return int(text)


def run_id(value: object) -> int:
    """`42`, or a run as pages and logs show it: `#42`, `index_site #42`, `1,042`."""
    if not (found := _RUN.fullmatch(str(value).strip())):
        raise ArgumentTypeError(f"must be a run's id, such as 42, not {value!r}")
    return int(found[1].replace(",", ""))


def names(value: object) -> tuple[str, ...]:
    parts = map(str, value) if isinstance(value, list | tuple) else str(value).split(",")
    found = tuple(dict.fromkeys(filter(None, map(str.strip, parts))))
    if not found or not all(name.isprintable() for name in found):
        raise ArgumentTypeError(f"must be one or more names, parted by commas, not {value!r}")
    return found


def duration(value: object) -> timedelta:
    """`90` seconds, `30d`, `1h30m`, `2 weeks`, `01:30:00` or `P30D`."""
    try:
        return timedelta(seconds=to_seconds(_seconds(str(value).strip())))
    except (ValueError, OverflowError):
        raise ArgumentTypeError(
            f"must be a time of up to 100 years in s, m (minutes), h, d or w, such as 30d or 1h30m, not {value!r}"
        ) from None


def age(value: object) -> timedelta:
    """A duration with its unit: whoever types `30` for thirty days must not lose all but 30 seconds."""
    text = str(value).strip()
    if re.fullmatch(_NUMBER, text) and float(text):
        raise ArgumentTypeError(f"needs a unit, such as {text}d for days or {text}h for hours")
    return duration(value)


def _seconds(text: str) -> float | timedelta | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if _ISO_OR_CLOCK.fullmatch(text):
        return parse_duration(text)
    parts = _PART.findall(text)
    # A capital M may mean months, which have no fixed length.
    if not parts or _PART.sub("", text) or any(unit == "M" or unit.lower() not in _UNITS for _, unit in parts):
        return None
    return sum(float(number) * _UNITS[unit.lower()] for number, unit in parts)

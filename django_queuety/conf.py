"""The QUEUETY setting."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from django_queuety import job_ids
from django_queuety.units import to_seconds


@dataclass(frozen=True, slots=True)
class Settings:
    WORKER_TIMEOUT: float = 30.0
    POLL_INTERVAL: float | None = None  # None leaves it to the database's own default.
    IMPORT_GRACE: float = 600.0
    MAX_ITEMS: int = 1_000_000
    MAX_VALUE_BYTES: int = 128 * 1024 * 1024
    MAX_DEPTH: int = 100
    MAX_TRANSITIONS: int = 10_000


KEYS = tuple(field.name for field in fields(Settings))

# What ids, a PostgreSQL statement and Python's recursion limit can hold.
_CEILINGS = {
    "MAX_ITEMS": job_ids.STRIDE,
    "MAX_VALUE_BYTES": 256 * 1024 * 1024,
    "MAX_DEPTH": 200,
    "MAX_TRANSITIONS": 500_000_000,
}


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A hint for a name that is not among `known`."""
    names = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), names, n=1)
    return f"Did you mean {names[close[0]]!r}?" if close else f"Known: {', '.join(list(names.values())[:20])}."


def clean(key: str, value: object) -> float:
    """One setting's value, or ImproperlyConfigured."""
    if key not in KEYS:
        raise ImproperlyConfigured(f"QUEUETY has an unknown key {key!r}. {did_you_mean(key, KEYS)}")
    try:
        if key in _CEILINGS:
            if type(value) is not int or not 1 <= value <= _CEILINGS[key]:
                raise ValueError(f"must be a whole number from 1 to {_CEILINGS[key]:,}")
            return value
        seconds = to_seconds(value)
        if not seconds and key != "IMPORT_GRACE":
            raise ValueError("must be more than 0 seconds")
        return seconds
    except ValueError as error:
        raise ImproperlyConfigured(f"QUEUETY[{key!r}] {error}, not {value!r}.") from None


def given() -> Mapping[str, Any]:
    """The setting as the project wrote it."""
    values = getattr(settings, "QUEUETY", {})
    if not isinstance(values, Mapping):
        raise ImproperlyConfigured(f"QUEUETY must be a dict, not {type(values).__name__}.")
    return values


@cache
def get() -> Settings:
    values: dict[str, Any] = {key: clean(key, value) for key, value in given().items()}
    return Settings(**values)


@receiver(setting_changed)
def _forget(setting: str, **kwargs: object) -> None:
    if setting == "QUEUETY":
        get.cache_clear()

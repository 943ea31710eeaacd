"""Job options: what users may write, how it is checked, and what the engine reads."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from enum import Enum, auto
from typing import Any, Literal, TypedDict

from django_queuety.conf import did_you_mean
from django_queuety.definition import backoff
from django_queuety.exceptions import DefinitionError
from django_queuety.text import class_path
from django_queuety.units import SECOND, to_seconds

Duration = float | timedelta
Layer = dict[str, Any]  # Checked options from one place, as JSON data.


class StepOptions(TypedDict, total=False):
    """The options of `then` and `on_failure`, and of every other step."""

    max_attempts: int
    backoff: Literal["fixed", "linear", "exponential"] | Sequence[Duration]
    backoff_base: Duration
    retry_on: type[BaseException] | Sequence[type[BaseException]] | None
    timeout: Duration | None
    queue: str
    priority: int
    rate_limit: str | None
    rate_key: str | None
    atomic: bool


class ParallelOptions(StepOptions, total=False):
    fail_fast: bool


class ForEachOptions(ParallelOptions, total=False):
    """Every option. `workflow()` takes them all."""

    concurrency: int | None
    max_failures: int | str
    deadline: Duration | None
    batch_size: int | None
    stream_results: bool


def whole_number(low: int, high: int = 10**9) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
            raise ValueError(f"must be a whole number from {low} to {high:,}")
        return int(value)

    return check


def label(value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 200 or not value.isprintable() or value != value.strip():
        raise ValueError("must be 1 to 200 printable characters, with no space at either end")
    return str.__str__(value)


def labels(value: Any) -> list[str]:
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise ValueError("must be a list of state keys")
    return list(dict.fromkeys(map(label, value)))


def _queue(value: Any) -> str:
    if "," in label(value):
        raise ValueError("must have no comma, which parts the names in --queues")
    return label(value)


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be True or False")
    return value


def positive_duration(value: Any) -> float:
    if not to_seconds(value):
        raise ValueError("must be more than 0 seconds")
    return to_seconds(value)


def _backoff(value: Any) -> str | list[float]:
    if isinstance(value, list | tuple) and value:
        return [checked("each delay of backoff", to_seconds, delay) for delay in value]
    if not isinstance(value, str) or value not in backoff.STRATEGIES:
        raise ValueError("must be 'fixed', 'linear', 'exponential' or a list of one or more delays")
    return str.__str__(value)


def _retry_on(value: Any) -> list[str]:
    kinds = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise ValueError("must be an exception class or a list of them")
    return sorted(map(class_path, kinds))


def _rate(value: Any) -> str:
    pattern = r"([1-9][0-9]{0,8})/(?:(s)(?:ec|econd)?|(m)(?:in|inute)?|(h)(?:r|our)?)"
    match = isinstance(value, str) and re.fullmatch(pattern, re.sub(r"\s*/\s*", "/", value.strip().lower()))
    if not match:
        raise ValueError("must look like '50/s', '600/m' or '1000/h'")
    return f"{match[1]}/{match[2] or match[3] or match[4]}"


def _max_failures(value: Any) -> int | str:
    if isinstance(value, str):
        match = re.fullmatch(r"\s*([0-9]{1,3}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})\s*%\s*", value)
        if match and float(match[1]) <= 100:
            return f"{match[1]}%"
    elif type(value) is int and value >= 0:
        return value
    raise ValueError("must be a count from 0, or a share from '0%' to '100%' such as '0.5%'")


def _optional(check: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda value: None if value is None else check(value)


class Place(Enum):
    """The steps that an option fits."""

    ANY_STEP = auto()
    FAN_OUT = auto()  # `parallel` and `for_each`.
    FOR_EACH = auto()


@dataclass(frozen=True)
class _Rule:
    check: Callable[[Any], object]  # It returns the value as JSON data, or raises ValueError.
    place: Place
    mode_all_only: bool  # A race has no use for it.
    shared: bool  # It concerns the whole step, so the handlers of a `parallel` must agree on it.


def _option(
    default: object,
    check: Callable[[Any], object],
    place: Place = Place.ANY_STEP,
    *,
    mode_all_only: bool = False,
    shared: bool = False,
) -> Any:
    """An option whose default is None also takes None."""
    rule = _Rule(_optional(check) if default is None else check, place, mode_all_only, shared)
    return field(default=default, metadata={"rule": rule})


@dataclass(frozen=True)
class Options:
    """Every option, as the engine reads it. A new one also needs a line in a TypedDict above, for type checkers."""

    max_attempts: int = _option(3, whole_number(1))
    backoff: str | Sequence[float] = _option("exponential", _backoff)
    backoff_base: float = _option(5.0, to_seconds)
    retry_on: Sequence[str] | None = _option(None, _retry_on)  # Class paths, matched without importing them.
    timeout: float | None = _option(None, positive_duration)
    queue: str = _option("default", _queue, shared=True)
    priority: int = _option(0, whole_number(-100, 100), shared=True)
    rate_limit: str | None = _option(None, _rate, shared=True)
    rate_key: str | None = _option(None, label, shared=True)
    atomic: bool = _option(False, flag)
    fail_fast: bool = _option(True, flag, Place.FAN_OUT, mode_all_only=True, shared=True)
    concurrency: int | None = _option(None, whole_number(1), Place.FOR_EACH)
    max_failures: int | str = _option(0, _max_failures, Place.FOR_EACH, mode_all_only=True)
    deadline: float | None = _option(None, positive_duration, Place.FOR_EACH)
    batch_size: int | None = _option(None, whole_number(1), Place.FOR_EACH)
    stream_results: bool = _option(False, flag, Place.FOR_EACH)

    @property
    def interval_us(self) -> int:
        """The time between two starts, or 0 with no rate limit."""
        if self.rate_limit is None:
            return 0
        count, _, unit = self.rate_limit.partition("/")
        return -(-{"s": 1, "m": 60, "h": 3600}[unit] * SECOND // int(count))


_RULES: dict[str, _Rule] = {option.name: option.metadata["rule"] for option in fields(Options)}


def _names_in(*places: Place) -> frozenset[str]:
    return frozenset(name for name, rule in _RULES.items() if rule.place in places)


STEP_OPTIONS = _names_in(Place.ANY_STEP)
PARALLEL_OPTIONS = _names_in(Place.ANY_STEP, Place.FAN_OUT)
FOR_EACH_OPTIONS = _names_in(*Place)
MODE_ALL_OPTIONS = frozenset(name for name, rule in _RULES.items() if rule.mode_all_only)
SHARED_OPTIONS = tuple(name for name, rule in _RULES.items() if rule.shared)

# Names whose nearest spelling would mislead.
_HINTS = {
    "max_retries": "Use 'max_attempts', which counts the first attempt too.",
    "retries": "Use 'max_attempts', which counts the first attempt too.",
    "autoretry_for": "Did you mean 'retry_on'?",
    "time_limit": "Did you mean 'timeout'?",
    "reducer": "Did you mean for_each's 'reducer_class'?",
    "delay": "Pass it to dispatch().",
    "undo": "Only then() and for_each() take it.",
    "undo_on_failure": "Only workflow() takes it.",
    "input_keys": "Only then(), parallel() and for_each() take it.",
    "output_keys": "Only then(), parallel() and for_each() take it.",
}


def checked(name: str, check: Callable[[Any], Any], value: object) -> Any:
    try:
        return check(value)
    except ValueError as error:
        raise DefinitionError(f"{name} {error}, not {reprlib.repr(value)}.") from None


def clean(given: Mapping[str, object], where: str) -> Layer:
    try:
        for name in given:
            if name not in _RULES:
                hint = _HINTS.get(name) or did_you_mean(name, _RULES)
                raise DefinitionError(f"unknown option {name!r}. {hint}")
        return {name: checked(name, _RULES[name].check, value) for name, value in given.items()}
    except DefinitionError as error:
        raise DefinitionError(f"{where}: {error}") from None

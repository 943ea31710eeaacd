"""Time. The engine counts in whole microseconds; names that end in `_us` hold them."""

import time
from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.utils import timezone

SECOND = 1_000_000
MAX_SECONDS = 100 * 365 * 86400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_seconds(value: object, *, signed: bool = False) -> float:
    """Read a user's duration. The ValueError's text completes a sentence that starts with the value's name."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise ValueError("must be a number of seconds or a timedelta")
    if not (-MAX_SECONDS if signed else 0) <= seconds <= MAX_SECONDS:
        raise ValueError("must be between 0 seconds and 100 years")
    return float(seconds)


def to_us(seconds: float) -> int:
    return round(seconds * SECOND)


def monotonic_us() -> int:
    """A clock that all processes of one machine share, and that is never stored."""
    return time.monotonic_ns() // 1000


def to_datetime(epoch_us: int) -> datetime:
    """The moment as Django's own fields give it: aware, or naive local time under USE_TZ=False."""
    moment = _EPOCH + timedelta(microseconds=epoch_us)
    return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())

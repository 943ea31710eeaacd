"""Time. The engine counts in whole microseconds; names that end in `_us` hold them."""

import re
import reprlib
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from email.utils import parsedate_to_datetime
from numbers import Real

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


def to_delay(value: object) -> float | None:
    """The seconds to wait for a duration, a datetime or a Retry-After header. None for an absent or blank header."""
    try:
        when = value.decode("latin-1") if isinstance(value, bytes) else value
        if isinstance(when, str):
            when = _read_header(when.strip())
        if when is None:
            return None
        if isinstance(when, datetime):
            when = (when if timezone.is_aware(when) else timezone.make_aware(when)) - datetime.now(UTC)
        if isinstance(when, timedelta):
            when = when.total_seconds()
        if isinstance(when, Real | Decimal) and not isinstance(when, bool):
            # A date that has just passed means "now".
            return max(0.0, to_seconds(float(when), signed=True))
    except (ValueError, OverflowError):
        pass
    raise ValueError(
        "RetryAfter's delay must be seconds, a timedelta, a datetime or the value of a Retry-After header, "
        f"within 100 years, not {reprlib.repr(value)}"
    )


def _read_header(text: str) -> float | datetime | None:
    if not text:
        return None
    # HTTP clients join a header that was sent twice with a comma and a space.
    numbers = text.split(", ")
    if all(re.fullmatch(r"[-+]?[0-9]+(\.[0-9]+)?", number) for number in numbers):
        return max(map(float, numbers))
    moment = parsedate_to_datetime(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)  # An HTTP date is always in UTC.


def to_us(seconds: float) -> int:
    return round(seconds * SECOND)


def monotonic_us() -> int:
    """A clock that all processes of one machine share, and that is never stored."""
    return time.monotonic_ns() // 1000


def to_datetime(epoch_us: int) -> datetime:
    """The moment as Django's own fields give it: aware, or naive local time under USE_TZ=False."""
    moment = _EPOCH + timedelta(microseconds=epoch_us)
    return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())


def to_epoch_us(moment: datetime) -> int:
    """The reverse of `to_datetime`. A naive moment is in the project's time zone."""
    aware = moment if timezone.is_aware(moment) else moment.replace(tzinfo=timezone.get_default_timezone())
    return (aware - _EPOCH) // timedelta(microseconds=1)

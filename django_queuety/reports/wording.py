"""Numbers and times, in the reader's language and time zone."""

from django.utils import formats, timezone
from django.utils.translation import gettext as _

from django_queuety.units import SECOND, to_datetime


def number(value: int) -> str:
    return formats.number_format(value, force_grouping=True)


def duration(span_us: float) -> str:
    """At most two units, such as `40 ms`, `2.5 s` or `3 h 20 min`."""
    millis = max(0, round(span_us / 1000))
    if millis < 1000:
        return _("%s ms") % millis
    if millis < 10_000:
        return _("%s s") % formats.number_format(millis / 1000, 1)
    minutes, seconds = divmod(millis // 1000, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, _("%s d")), (hours, _("%s h")), (minutes, _("%s min")), (seconds, _("%s s"))]
    first = next(place for place, (count, _unit) in enumerate(parts) if count)
    return " ".join(unit % count for count, unit in parts[first : first + 2] if count)


def seconds(value: float) -> str:
    return duration(value * SECOND)


def moment(epoch_us: int, now_us: int | None = None) -> str:
    """The date and time. Given `now_us`, a moment of the same day is the time alone."""

    def local(value: int) -> str:
        when = to_datetime(value)
        return f"{timezone.localtime(when) if timezone.is_aware(when) else when:%Y-%m-%d %H:%M:%S}"

    text = local(epoch_us)
    return text if now_us is None else text.removeprefix(local(now_us)[:11])


def ahead(epoch_us: int, now_us: int) -> str:
    return _("%(moment)s (in %(span)s)") % {"moment": moment(epoch_us, now_us), "span": duration(epoch_us - now_us)}


def rate(per_second: float) -> str:
    """In the smallest unit that makes it at least one."""
    units = ((1, _("%s/s")), (60, _("%s/min")), (3600, _("%s/h")))
    factor, unit = next((entry for entry in units if per_second * entry[0] >= 1), units[-1])
    value = per_second * factor
    return unit % (number(round(value)) if value >= 10 else formats.number_format(round(value, 1), 1))

"""Output. Every line passes through here, so that stored text cannot drive the terminal."""

import datetime
import json
import shutil
import time
from base64 import b64encode
from collections.abc import Iterable, Sequence
from typing import Any

from django.core.management.base import OutputWrapper
from django.utils import timezone
from django.utils.duration import duration_iso_string

from django_queuety.codec import LazyList, encode, registry, show
from django_queuety.codec.showing import Encoded
from django_queuety.text import printable

_BAR_WIDTH = 24
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 5.0


class Terminal:
    def __init__(self, stream: OutputWrapper, *, quiet: bool) -> None:
        self._stream = stream
        self._quiet = quiet
        self._progress = ""  # What `progress` last showed.
        self._next_progress = 0.0

    def line(self, text: str = "") -> None:
        self._write(printable(text))

    def note(self, text: str) -> None:
        """A line that `--verbosity 0` leaves out."""
        if not self._quiet:
            self.line(text)

    def block(self, text: str) -> None:
        """Several lines, indented so that none can pass for one of the command's own."""
        for line in text.rstrip("\n").split("\n") if text else ():
            self.line(f"    {line}")

    def json(self, value: object) -> None:
        """One line of ASCII."""
        self._write(json.dumps(_as_json(value)))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            self._write("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

    def progress(self, done: int, total: int, text: str, *, last: bool = False) -> None:
        """A bar: redrawn in place on a terminal, and a new line now and then in a pipe. The `last` one stays."""
        filled = _BAR_WIDTH * min(done, total) // total if total else _BAR_WIDTH
        bar = f"[{'#' * filled:-<{_BAR_WIDTH}}] {done:,}/{total:,} {printable(text)}"
        if self._quiet or (not last and (bar == self._progress or time.monotonic() < self._next_progress)):
            return
        in_place = self._stream.isatty() and not last
        if in_place:
            self._write(bar[: shutil.get_terminal_size().columns - 1], ending="")
        else:
            self._write(bar)
        self._progress = "" if last else bar
        self._next_progress = time.monotonic() + (_REDRAW_SECONDS if in_place else _LOG_SECONDS)

    def clear_progress(self) -> None:
        if self._progress and self._stream.isatty():
            self._stream.write("\r\x1b[K", ending="")
            self._stream.flush()
        self._progress = ""

    def _write(self, text: str, ending: str = "\n") -> None:
        self.clear_progress()
        self._stream.write(text, ending=ending)
        self._stream.flush()


def local_time(moment: datetime.datetime) -> str:
    return f"{timezone.localtime(moment) if timezone.is_aware(moment) else moment:%Y-%m-%d %H:%M:%S %Z}".rstrip()


def _as_json(value: object) -> object:
    """With only what JSON has, in keys too. DjangoJSONEncoder would drop microseconds and refuse an aware time."""
    if registry.for_class(type(value)):
        value = show(encode(value))
    match value:
        case None | str() | int() | float():
            return value
        case Encoded():
            return _as_json(value.value)
        case dict():
            return {_as_key(key): _as_json(member) for key, member in value.items()}
        case list() | tuple() | LazyList():
            return [_as_json(member) for member in value]
        case set() | frozenset():
            return _in_order([_as_json(member) for member in value])
        case bytes():
            return b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return duration_iso_string(value)
    return str(value)


def _as_key(key: object) -> object:
    plain = _as_json(key)
    return json.dumps(plain) if isinstance(plain, dict | list) else plain


def _in_order(members: list[Any]) -> list[Any]:
    try:
        return sorted(members)
    except TypeError:
        return sorted(members, key=json.dumps)

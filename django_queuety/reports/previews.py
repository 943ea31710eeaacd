"""Stored values cut to size. The database does the cutting, so a huge value is never sent or decoded."""

import json
import pprint
from dataclasses import dataclass
from typing import Any

from django.db.models import Case, TextField, Value, When
from django.db.models.functions import Left, Length, Right, Substr
from django.db.models.lookups import Exact

from django_queuety import codec
from django_queuety.codec import aggregates
from django_queuety.codec.showing import LONGEST_ESCAPE, Missing, first_characters, show, show_start
from django_queuety.models import Workflow

LINE = 120
BLOCK = 4_000

_STATE_END = 200_000  # Characters read from each end of a state.
_STATE_KEYS = 50
_STATE_SHOWN = 24_000  # Shared between its keys.


@dataclass(frozen=True)
class Preview:
    """The start of a value. Its texts are Python's own notation, which escapes whatever is not printable."""

    value: Any
    cut: bool

    @property
    def line(self) -> str:
        text = repr(self.value)
        return text if len(text) <= LINE else f"{text[:LINE]}…"

    @property
    def block(self) -> str:
        text = pprint.pformat(self.value, width=100, compact=True, sort_dicts=False)
        # Indentation multiplies the size of a deeply nested value.
        return text if len(text) <= 4 * len(flat := repr(self.value)) else flat


@dataclass(frozen=True)
class Entry:
    key: str
    preview: Preview | None  # None for an aggregate whose results are in job rows.
    step_id: int | None = None  # The step that has them.
    length: int | None = None  # Of a list, if all of it was read.


@dataclass(frozen=True)
class StatePreview:
    entries: list[Entry]
    complete: bool  # False if there may be more keys than these.


def head(column: str, limit: int) -> Left:
    """What to select for `preview(..., limit)`. The extra character shows that there is more."""
    return Left(column, limit * LONGEST_ESCAPE + 1)


def preview(text: str, limit: int) -> Preview:
    """`limit` counts characters as they are shown, so text in any script gets the same room."""
    start = first_characters(text, limit)
    return Preview(show(text), cut=False) if start == text else Preview(show_start(start), cut=True)


def output_preview(text: str, limit: int, *, is_state: bool) -> Preview:
    """A job's output. That of any job but a `for_each` branch is stored as a state."""
    if not is_state:
        return preview(text, limit)
    start = first_characters(text, limit)
    if start == text:
        return Preview(_show_entries(text), cut=False)
    if text[len(start)] == "\n":
        start += "\n"  # That line is whole, so the ellipsis follows it.
    whole_lines, _, last_line = start.rpartition("\n")
    key, has_value, value = last_line.partition("\t")
    last = {show(key): show_start(value)} if has_value else {Missing(): Missing()}
    return Preview(_show_entries(whole_lines) | last, cut=True)


def _show_entries(text: str) -> dict[Any, Any]:
    return {show(key): show(value) for key, value in codec.split_state(text).items()}


def state_preview(run_id: int) -> StatePreview:
    """Both ends are read, because one long list would otherwise hide every key after it."""
    short = Exact(Length(Substr("stored_state", _STATE_END + 1, 1)), 0)
    tail = Case(When(short, then=Value("")), default=Right("stored_state", _STATE_END), output_field=TextField())
    found = Workflow.objects.filter(pk=run_id).values_list(Left("stored_state", _STATE_END), tail).first()
    start, end = found or ("", "")
    lines = start.split("\n") if start else []
    unfinished = lines[-1].partition("\t")[0] if end else None
    later = codec.split_state(end.partition("\n")[2])
    values = dict(line.split("\t") for line in lines if "\t" in line) | later
    shown = list(values.items())[:_STATE_KEYS]
    limit = min(BLOCK, _STATE_SHOWN // max(1, len(shown)))
    entries = [_entry(key, value, limit, whole=key != unfinished or key in later) for key, value in shown]
    return StatePreview(entries, complete=not end and len(shown) == len(values))


def _entry(key: str, value: str, limit: int, *, whole: bool) -> Entry:
    shown = preview(key, LINE)
    name = shown.value if isinstance(shown.value, str) and shown.value.isprintable() else shown.line
    if not whole:
        return Entry(name, Preview(show_start(first_characters(value, limit)), cut=True))
    if aggregates.is_reference(value):
        return Entry(name, None, step_id=json.loads(value)["v"])
    return Entry(name, preview(value, limit), length=codec.count_items(value))

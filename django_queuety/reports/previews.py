"""Stored values cut to size. The database does the cutting, so a huge value is never sent or decoded."""

import json
import pprint
import re
from dataclasses import dataclass
from typing import Any

from django.db.models import Case, TextField, Value, When
from django.db.models.functions import Left, Length, Right, Substr
from django.db.models.lookups import Exact

from django_queuety import aggregates, codec
from django_queuety.models import Workflow

LINE = 120
BLOCK = 4_000

_STATE_END = 200_000  # Characters read from each end of a state.
_STATE_KEYS = 50
_STATE_SHOWN = 24_000  # Shared between its keys.
_PAIRS = '{"$":"dict","v":'
_REFERENCE = re.compile(r'\t\{"\$":"aggregate".*')
_SEPARATORS = re.compile(r"[,:\r]*")
_STRING_START = re.compile(r'"(?:[^"\\]|\\[^u]|\\u[0-9a-f]{4})*')
_scan = json.JSONDecoder().raw_decode


class _Rest:
    def __repr__(self) -> str:
        return "…"


_REST = _Rest()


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
    return Left(column, limit + 1)


def preview(text: str, limit: int) -> Preview:
    if len(text) <= limit:
        return Preview(codec.decode(text), cut=False)
    return Preview(_read(text[:limit], 0)[0], cut=True)


def output_preview(text: str, limit: int, *, is_state: bool) -> Preview:
    """A job's output. That of any job but a `for_each` branch is stored as a state."""
    if not is_state:
        return preview(text, limit)
    lines = _REFERENCE.sub('\t"…"', text[:limit]).replace("\t", ",").split("\n")
    pairs = ",".join(f"[{line}]" for line in lines if line)
    whole = f"{_PAIRS}[{pairs}]}}"
    return preview(whole, len(whole) if len(text) <= limit else len(whole) - len("]]}"))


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
        return Entry(name, Preview(_read(value[:limit], 0)[0], cut=True))
    if aggregates.is_reference(value):
        return Entry(name, None, step_id=json.loads(value)["v"])
    return Entry(name, preview(value, limit), length=codec.count_items(value))


def _read(text: str, at: int) -> tuple[Any, int]:
    """The value at `at` and its end, in a text that stops short. What is missing reads as an ellipsis."""
    try:
        end = _scan(text, at)[1]
    except ValueError:
        return _read_unfinished(text, at), len(text)
    # A number that touches the end, or stops at half an exponent or fraction, may have had more digits.
    if text[at] in "-0123456789" and text[end : end + 1] in ("", ".", "e"):
        return _REST, len(text)
    return codec.decode(text[at:end]), end


def _read_unfinished(text: str, at: int) -> Any:
    if text.startswith(_PAIRS, at):
        pairs = _read(text, at + len(_PAIRS))[0]
        found = [pair[:2] for pair in pairs if isinstance(pair, list)] if isinstance(pairs, list) else []
        return _trailing_off(dict(pair for pair in found if len(pair) == 2))
    if string := _STRING_START.match(text, at):
        return json.loads(f'{string[0]}"') + "…"
    if text[at : at + 1] not in ("[", "{") or text.startswith('{"$"', at):
        return _REST
    members, end = [], at + 1
    while end < len(text):
        separators = _SEPARATORS.match(text, end)
        member, end = _read(text, separators.end() if separators else end)
        members.append(member)
    if text[at] == "[":
        return members if members and members[-1] is _REST else [*members, _REST]
    return _trailing_off(dict(zip(members[::2], [*members[1::2], _REST], strict=False)))


def _trailing_off(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """With an ellipsis at its end, unless its last value has one."""
    return mapping if repr(mapping).rstrip("'\"]}").endswith("…") else mapping | {_REST: _REST}

"""Read a stored value, or its start, only to show it. None of the project's code runs, and no tag is an error."""

import json
import re
from base64 import b64decode
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django_queuety.codec.reading import READERS

LONGEST_ESCAPE = len(r"\ud83d\ude00")  # The most stored characters that one shown character takes.

_CHARACTER = r"[^\\]|\\[^u]|\\ud[89ab]..\\ud[c-f]..|\\u...."
_STRING_OR_MARK = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][{},:]')
_OPEN_STRING = re.compile(r'"(?:[^"\\]|\\.)*+')
_CLOSERS = {"[": "]", "{": "}"}


@dataclass(frozen=True)
class Missing:
    """What is not shown. `start` has the first digits of a long number."""

    start: str = ""

    def __repr__(self) -> str:
        return f"{self.start}…"


@dataclass(frozen=True, eq=False)
class Encoded:
    """A value of a registered type, as its `encode` gave it."""

    name: str
    value: Any

    def __repr__(self) -> str:
        return f"{self.name}({self.value!r})"


def show(text: str) -> Any:
    return json.loads(text, object_hook=_untag)


def first_characters(text: str, count: int) -> str:
    """The start of a stored text. An escape counts as the one character that it stands for, and is never split."""
    match = re.match(f"(?:{_CHARACTER}){{0,{count}}}+", text)
    return match[0] if match else ""


def show_start(start: str) -> Any:
    """The value that begins with these `first_characters`, with an ellipsis where they stop.

    The last member may be unfinished, so it is replaced. Then the open brackets are closed, which makes it JSON again.
    """
    closers: list[str] = []
    kept, closing, wants_key = 0, "", False
    for token in _STRING_OR_MARK.finditer(start):
        mark = token[0]
        if mark in _CLOSERS:
            closers.append(_CLOSERS[mark])
        elif mark in ("]", "}"):
            closers.pop()
        if mark in ("[", "{", ",", ":"):  # A member begins here.
            kept, closing = token.end(), "".join(reversed(closers))
            wants_key = closing.startswith("}") and mark != ":"
    member = start[kept:]
    if len(closers) < len(closing):  # The member is whole, and so is its list or dict. The cut is just after them.
        return show_start(f"{start},") if closers else show(start)
    return show(start[:kept] + _trailing_off(member, is_key=wants_key) + closing)


def _trailing_off(member: str, *, is_key: bool) -> str:
    """JSON for an unfinished member."""
    number = re.match(r"[-+.e0-9]*", member)
    missing = json.dumps({"$": "missing", "v": number[0] if number else ""})
    string = _OPEN_STRING.match(member)
    text = f'{string[0]}…"' if string else None
    if is_key:
        return (text or '"…"') + f":{missing}"
    return text or missing


def _pairs(pairs: list[Any]) -> dict[Any, Any]:
    """An unfinished dict's last pair may lack its value, or its key too."""
    whole = [pair for pair in pairs if isinstance(pair, list) and len(pair) >= 2]
    shown = {key: value for key, value, *_ in whole}
    is_finished = all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)
    return shown if is_finished else shown | {Missing(): Missing()}


def _bytes(text: str) -> object:
    if not text.endswith("…"):
        return b64decode(text)
    return Missing(repr(b64decode(text[: (len(text) - 1) // 4 * 4])))


_READERS: dict[str, Callable[[Any], object]] = {
    **READERS,
    "missing": Missing,
    "aggregate": lambda step_id: Missing(),
    "dict": _pairs,
    "bytes": _bytes,
    "registered": lambda pair: Encoded(*pair),
}


def _untag(mapping: dict[str, Any]) -> object:
    if "$" not in mapping:
        return mapping
    try:
        tag, payload = mapping.values()
        return _READERS[tag](payload)
    except Exception:
        return Missing()  # It is unfinished.

"""A stored state: one `key<TAB>value` line for each key, both in JSON.

A value that is a list has a carriage return after each of its own commas. JSON text holds none of
these three characters raw, so the engine merges states and cuts out items without parsing a user's data.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from json import JSONDecoder

from django.utils.datastructures import MultiValueDict

from django_queuety import conf
from django_queuety.codec.showing import show
from django_queuety.codec.writing import Refusal, same_keys, too_large, write, write_key

Entries = dict[str, str]  # Encoded key to encoded value.

_ITEM_COMMA = ",\r"
_BLOCK = 1024
_scan = JSONDecoder().raw_decode
_TAG = re.compile(r'\{"\$":"(?P<tag>registered","v":\["(?P<name>[^"]*)|\w+)')
_TYPE_NAMES = {"aggregate": "dict", "bytes": "bytes object", "decimal": "Decimal", "uuid": "UUID"}


def encode_state(state: object, where: str = "state") -> Entries:
    if not isinstance(state, Mapping) or isinstance(state, MultiValueDict):
        raise Refusal(f"it must be a dict, not {type(state).__name__}").at(where)
    limits = conf.get()
    room = limits.MAX_VALUE_BYTES
    entries = {}
    for key, value in state.items():
        path = []
        try:
            name = write_key(key, limits.MAX_DEPTH - 1, room)
            if name in entries:
                raise same_keys()
            path = [key]
            entries[name] = write(value, limits.MAX_DEPTH - 1, room, _ITEM_COMMA)
            room -= len(name) + len(entries[name]) + 2
            if room < 0:
                raise too_large()
        except Refusal as refusal:
            refusal.path += path
            raise refusal.at(where) from refusal.__cause__
    return entries


def check_size(entries: Entries) -> None:
    if sum(len(key) + len(value) + 2 for key, value in entries.items()) > conf.get().MAX_VALUE_BYTES:
        raise too_large().at("the merged state")


def join_state(entries: Entries) -> str:
    return "\n".join(map("\t".join, entries.items()))


def split_state(text: str) -> Entries:
    return dict(line.split("\t") for line in text.split("\n")) if text else {}


def as_entry(value: str) -> str:
    """A stored value, such as an item, in the form that it has as an entry of a state."""
    if value[0] != "[" or value == "[]":
        return value
    elements, start = [], 1
    while start < len(value):
        _, stop = _scan(value, start)
        elements.append(value[start:stop])
        start = stop + 1
    return f"[{_ITEM_COMMA.join(elements)}]"


def as_value(entries: Entries) -> str:
    """The entries of a state, as one stored dict."""
    pairs = [(key, value.replace(_ITEM_COMMA, ",")) for key, value in entries.items()]
    if all(key[0] == '"' and key != '"$"' for key in entries):
        return "{" + ",".join(f"{key}:{value}" for key, value in pairs) + "}"
    return '{"$":"dict","v":[' + ",".join(f"[{key},{value}]" for key, value in pairs) + "]}"


def count_items(value: str) -> int | None:
    """The length of an entry's list, or None if it holds something else."""
    if value[0] != "[":
        return None
    return 0 if value == "[]" else value.count("\r") + 1


class Items:
    """The stored elements of an entry's list. It indexes blocks of the text, so a million cost no more memory."""

    def __init__(self, value: str) -> None:
        self._text = value
        self._firsts, self._starts = [0], [1]  # The index and the position of each block's first element.
        while start := value.find("\r", self._starts[-1] + _BLOCK) + 1:
            self._firsts.append(self._firsts[-1] + value.count("\r", self._starts[-1], start))
            self._starts.append(start)
        self._starts.append(len(value) + 1)

    def between(self, first: int, stop: int) -> list[str]:
        if first >= stop:
            return []
        low, high = bisect_right(self._firsts, first) - 1, bisect_left(self._firsts, stop)
        blocks = self._text[self._starts[low] : self._starts[high] - len(_ITEM_COMMA)]
        return blocks.split(_ITEM_COMMA)[first - self._firsts[low] : stop - self._firsts[low]] if blocks else []


def describe(value: str) -> str:
    """The type of an entry's value, for an error message."""
    if value == "null":
        return "None"
    if tagged := _TAG.match(value):
        name = _TYPE_NAMES.get(tagged["tag"], tagged["name"] or tagged["tag"])
    else:
        name = {"{": "dict", '"': "str"}.get(value[0]) or type(show(value)).__name__
    return f"an {name}" if name == "int" else f"a {name}"

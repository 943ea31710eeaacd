"""What a PostgreSQL statement may do to its session, judged by its text.

It errs on the safe side: a statement has no effect only if it reads or writes rows and calls nothing but a few
functions that are known to be pure.
"""

import re
from collections.abc import Iterable, Mapping
from enum import Flag, auto
from functools import lru_cache
from typing import NamedTuple


class Effect(Flag):
    NONE = 0
    SETS = auto()  # It changes a setting.
    UNKNOWN = auto()  # Only the server can tell what it did, as when it calls a function.
    LASTING = auto()  # It may leave something that a reset does not undo.
    ENDS_TRANSACTION = auto()


class Reading(NamedTuple):
    effect: Effect
    names: frozenset[str]  # Of the settings that it may have changed.


LONGEST_CACHED = 10_000
_NOISE = re.compile(r"""--[^\n]*|/\*.*?\*/|\b[eE]'(?:[^'\\]|\\.)*'|'[^']*'""", re.DOTALL)
_ON_ROWS = re.compile(r"[\s(]*(?:select|insert|update|delete|with|values|table|merge|explain|copy)\b")
_HARMLESS = re.compile(
    r"\s*(?:$|(?:begin|start|savepoint|release|rollback\s+(?:\w+\s+)?to|show|notify|lock|truncate|analy[sz]e|vacuum"
    r"|refresh|set\s+(?:local|constraints|transaction))\b)"
)
_END = re.compile(r"\s*(?:commit|end|rollback|abort)\b")
_SET = re.compile(r'\s*set\s+(?:session\s+)?(?:(?P<role>role)\b|(?P<name>[\w."]+)\s*(?:=|to\b))')
_OTHER_SET = re.compile(r"\s*(?:re)?set\b")
_INTO_TEMP = re.compile(r"\binto\s+(?:local\s+|global\s+)?temp")
_CALL = re.compile(r'(?P<table>\binto\s+(?:"[^"]*"|[\w.])+\s*\()|(?P<name>(?<![\w"])\w+|")\s*\(')
_CUSTOM_NAME = re.compile(r"[A-Za-z_]\w*(?:\.\w+)+")
_NAMED_IN_TEXT = re.compile(r"""(?:'|\bset\s+(?:session\s+)?"?)([a-z_]\w*(?:\.\w+)+)""")
# The keywords and functions that the ORM most often puts before a bracket.
_PURE_WORDS = """
    abs all and any array array_agg as avg between by case cast coalesce concat conflict count date_trunc distinct
    else except exists extract filter from greatest ilike in intersect join lateral least length like lower max min
    not now nullif numeric on or over returning round row row_number select set statement_timestamp string_agg sum
    then union unnest upper using values varchar when where
"""
_PURE = frozenset(_PURE_WORDS.split())


def read(sql: str) -> Reading:
    return _read_cached(sql) if len(sql) <= LONGEST_CACHED else _read(sql)


def names_among(params: object) -> list[str]:
    """The parameters that could name a setting of the project's own, which the server cannot list."""
    values = params.values() if isinstance(params, Mapping) else params if isinstance(params, Iterable) else ()
    return [value.lower() for value in values if type(value) is str and len(value) < 128 and is_custom_name(value)]


def is_custom_name(text: str) -> bool:
    return bool(_CUSTOM_NAME.fullmatch(text))


def _read(sql: str) -> Reading:
    effect, names = Effect.NONE, set()
    for statement in _NOISE.sub(" ", sql).lower().split(";"):
        if _ON_ROWS.match(statement):
            effect |= _effect_on_rows(statement)
        elif _HARMLESS.match(statement):
            continue
        elif _END.match(statement):
            effect |= Effect.ENDS_TRANSACTION
        elif found := _SET.match(statement):
            effect |= Effect.SETS
            names.add(found["role"] or found["name"].replace('"', ""))
        elif _OTHER_SET.match(statement):
            effect |= Effect.SETS | Effect.UNKNOWN
        else:
            effect |= Effect.LASTING | Effect.UNKNOWN
    if Effect.UNKNOWN in effect:
        names.update(_NAMED_IN_TEXT.findall(sql.lower()))
    return Reading(effect, frozenset(names))


_read_cached = lru_cache(maxsize=512)(_read)


def _effect_on_rows(statement: str) -> Effect:
    if "temp" in statement and _INTO_TEMP.search(statement):
        return Effect.LASTING
    called = {found["name"] for found in _CALL.finditer(statement) if not found["table"]} - _PURE
    if any(name == "set_config" or ("advisory" in name and "xact" not in name) for name in called):
        return Effect.SETS | Effect.UNKNOWN
    return Effect.UNKNOWN if called else Effect.NONE

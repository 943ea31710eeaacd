"""From the engine's SQL to each database's.

The engine writes each statement once, in the SQL that both databases share and these few forms:

    :name                                          A parameter.
    x IN :name                                     Membership of a list parameter.
    x IS TRUE                                      A flag that a partial index is on, among terms joined by AND.
    NOW_US                                         The database's clock.
    FOR NO KEY UPDATE [OF a, b] [SKIP LOCKED]      Row locks.

Text in quotes is never rewritten.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

_FORM = re.compile(
    r"""
      (?P<quoted>'[^']*'|"[^"]*")
    | \bIN\ :(?P<members>\w+)
    | (?<![:\w]):(?P<parameter>\w+)
    | (?P<flag>[\w.]+)\ IS\ TRUE\b
    | (?P<clock>\bNOW_US\b)
    | (?P<lock>\bFOR\ NO\ KEY\ UPDATE(?:\ OF\ \w+(?:,\ \w+)*)?(?:\ SKIP\ LOCKED)?)
    """,
    re.VERBOSE,
)


@dataclass(frozen=True, eq=False)
class Dialect:
    """How one driver spells each form. A `{0}` stands for what the form was given."""

    parameter: str  # It may use `{name}` and `{number}`.
    members: str
    flag: str
    clock: str
    lock: str
    percent: str = "%%"  # Drivers that mark parameters with % need any other doubled.


class Translation(NamedTuple):
    sql: str
    parameters: tuple[str, ...]  # In the order of their numbers.


@lru_cache(maxsize=1024)
def translate(sql: str, dialect: Dialect) -> Translation:
    numbers: dict[str, int] = {}

    def parameter(name: str) -> str:
        return dialect.parameter.format(name=name, number=numbers.setdefault(name, len(numbers) + 1))

    def spell(match: re.Match[str]) -> str:
        form = match.lastgroup or ""
        if form == "quoted":
            return match[form]
        if form == "parameter":
            return parameter(match[form])
        template: str = getattr(dialect, form)
        return template.format(parameter(match[form]) if form == "members" else match[form])

    return Translation(_FORM.sub(spell, sql.replace("%", dialect.percent)), tuple(numbers))


def parameters_as_columns(sql: str, table: str) -> str:
    """The same statement, reading each parameter from the column of that name in `table`."""
    return _FORM.sub(lambda match: f"{table}.{match['parameter']}" if match["parameter"] else match[0], sql)

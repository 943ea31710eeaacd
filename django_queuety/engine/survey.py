"""The first round trip of a tick. It locks the steps that need a worker, and looks at what is to come."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from django_queuety.db import Session
from django_queuety.db.table import Row
from django_queuety.store.rows import LOCKED_COLUMNS
from django_queuety.store.tables import INBOX, RATES, STEPS, STEPS_WITH_RUNS
from django_queuety.vocabulary import BULK_LINES, Pool

# Besides a pool's name, a step's source can be one of these.
_NAMED, _DUE = "named", "due"
_MOST_DUE = 200
_NOW = "NOW_US + :skew"
_QUIET_AFTER = 20  # Busy surveys in a row that found nothing in a source.


@dataclass(slots=True)
class Wanted:
    """Which steps to lock. Those whose runs another transaction has are skipped."""

    named: Collection[int]
    due: bool  # Whether to take those whose `wake_us` has come.
    pools: dict[str, int]  # So many of the ready steps of each, in order of right.
    queues: Sequence[str] = ()  # Empty means all.
    shunned: Collection[str] = ()  # Handlers whose steps are not taken as ready.
    avoided: Collection[int] = ()  # Steps that are taken only if they are named.


class Survey(NamedTuple):
    now_us: int
    rows: list[Row]  # Of LOCKED_COLUMNS, with the named steps first.
    has_due: bool
    has_more_due: bool
    full_pools: bool  # Some pool has more ready steps than were wanted, or just as many.
    firsts: list[int]  # The first step of each line, whether or not it could be locked.
    is_gate_due: bool
    has_mail: bool
    next_wake_us: int | None  # When a step or a gate next falls due.


class _Shape(NamedTuple):
    """What of `Wanted` decides the statements' text."""

    due: bool
    pools: tuple[str, ...]
    queue_count: int
    shuns: bool
    avoids: bool
    quiet: frozenset[str]


class _Line(NamedTuple):
    source: str
    where: str  # With the order.
    limit: str


class Surveyor:
    """It remembers which sources have been empty of late.

    Each source that a survey locks from is a part of its statement, and starting those parts is most of what a small
    tick costs the database. So the quiet ones share one cheap probe, and if that finds a step, the survey is repeated.
    """

    def __init__(self) -> None:
        # For each source, how many more busy surveys may find it empty.
        self._patience = dict.fromkeys([_DUE, *(pool.value for pool in Pool)], _QUIET_AFTER)
        self._patience |= dict.fromkeys(BULK_LINES.values(), 0)

    def expect(self, sources: Iterable[str]) -> None:
        self._patience |= dict.fromkeys(sources, _QUIET_AFTER)

    def survey(self, session: Session, wanted: Wanted) -> Survey:
        while True:
            quiet = frozenset(source for source, left in self._patience.items() if not left)
            found, seen = _survey(session, wanted, quiet)
            if found.rows:
                self._patience = {source: max(0, left - 1) for source, left in self._patience.items()}
            self.expect(seen)
            if quiet.isdisjoint(seen):
                return found


def _survey(session: Session, wanted: Wanted, quiet: frozenset[str]) -> tuple[Survey, set[str]]:
    """It also returns the sources that have steps."""
    shape = _Shape(
        wanted.due, tuple(wanted.pools), len(wanted.queues), bool(wanted.shunned), bool(wanted.avoided), quiet
    )
    params: dict[str, Any] = {
        "skew": session.skew_us,
        "named": list(wanted.named),
        "shunned": list(wanted.shunned),
        "avoided": list(wanted.avoided),
        **{f"queue_{number}": queue for number, queue in enumerate(wanted.queues)},
        **{f"most_{pool}": most for pool, most in wanted.pools.items()},
    }
    locked = session.ask(_lock_sql(shape), **params)
    [(now, step_wake, gate_wake, due_gate, mail, stirring, *firsts)] = session.query(_outlook_sql(shape), **params)
    rows, counts = [row[1:] for row in locked.rows], Counter(row[0] for row in locked.rows)
    seen = {line.source for line, first in zip(_lines(shape), firsts, strict=True) if first is not None}
    if stirring is not None:
        seen.add(stirring)
    if wanted.due and step_wake is not None and step_wake <= now + session.skew_us:
        seen.add(_DUE)
    found = Survey(
        now_us=now,
        rows=rows,
        has_due=counts[_DUE] > 0,
        has_more_due=counts[_DUE] >= _MOST_DUE,
        full_pools=any(counts[name] >= most for pool, most in wanted.pools.items() for name in _names(pool)),
        firsts=[first for first in firsts if first is not None],
        is_gate_due=wanted.due and due_gate is not None,
        has_mail=mail is not None,
        next_wake_us=min((wake for wake in (step_wake, gate_wake) if wake is not None), default=None),
    )
    return found, seen


@lru_cache(maxsize=256)
def _lines(shape: _Shape) -> list[_Line]:
    """Those to lock from."""
    allowed = " AND NOT s.id IN :avoided" if shape.avoids else ""
    lines = [_Line(_DUE, f"s.wake_us <= {_NOW}{allowed} ORDER BY s.wake_us", str(_MOST_DUE))] if shape.due else []
    if shape.shuns:
        allowed += " AND NOT s.handler IN :shunned"
    for pool in shape.pools:
        # Every worker delivers signals, whatever its queues.
        queues = [f" AND s.queue = :queue_{number}" for number in range(shape.queue_count) if pool != Pool.SIGNAL]
        for name, queue in product(_names(pool), queues or [""]):
            where = f"s.ready IS TRUE AND s.pool = '{name}'{queue}{allowed} ORDER BY s.priority DESC, s.served_us"
            lines.append(_Line(name, where, f":most_{pool}"))
    return [line for line in lines if line.source not in shape.quiet]


def _names(pool: str) -> list[str]:
    """The values of `Step.pool` that are served from this pool."""
    return [pool, BULK_LINES[pool]] if pool in BULK_LINES else [pool]


@lru_cache(maxsize=256)
def _lock_sql(shape: _Shape) -> str:
    """Each row is its source, then LOCKED_COLUMNS."""
    sources = [
        (_NAMED, "s.id IN :named"),
        *((line.source, f"{line.where} LIMIT {line.limit}") for line in _lines(shape)),
    ]
    return " UNION ALL ".join(
        f"SELECT * FROM (SELECT CAST('{source}' AS text) AS source, {LOCKED_COLUMNS} FROM {STEPS_WITH_RUNS}"
        f" WHERE {where} FOR NO KEY UPDATE OF w, s SKIP LOCKED) locked"
        for source, where in sources
    )


@lru_cache(maxsize=256)
def _outlook_sql(shape: _Shape) -> str:
    """One row, in the order in which `_survey` unpacks it."""
    quiet = ", ".join(f"'{name}'" for pool in shape.pools for name in _names(pool) if name in shape.quiet)
    # While nothing has been falling due, the next wake is the probe: it is then allowed to lie in the past.
    to_come = "IS NOT NULL" if shape.due and _DUE in shape.quiet else f"> {_NOW}"
    parts = [
        "NOW_US",
        f"(SELECT wake_us FROM {STEPS} WHERE wake_us {to_come} ORDER BY wake_us LIMIT 1)",
        f"(SELECT line_us FROM {RATES} WHERE line_us > 0 AND line_us > {_NOW} ORDER BY line_us LIMIT 1)",
        f"(SELECT line_us FROM {RATES} WHERE line_us > 0 AND line_us <= {_NOW} ORDER BY line_us LIMIT 1)",
        f"(SELECT id FROM {INBOX} ORDER BY id LIMIT 1)",
        # The order keeps it to the index that begins with the pool.
        f"(SELECT pool FROM {STEPS} WHERE ready IS TRUE AND pool IN ({quiet}) ORDER BY pool LIMIT 1)"
        if quiet
        else "NULL",
        *(f"(SELECT s.id FROM {STEPS_WITH_RUNS} WHERE {line.where} LIMIT 1)" for line in _lines(shape)),
    ]
    return f"SELECT {', '.join(parts)}"

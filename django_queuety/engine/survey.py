"""The first round trip of a tick. It locks the steps that need a worker, and looks at what is to come."""

from collections import Counter
from collections.abc import Collection, Sequence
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


@dataclass(slots=True)
class Wanted:
    """Which steps to lock. Those whose runs another transaction has are skipped."""

    named: Collection[int]
    due: bool  # Whether to take those whose `wake_us` has come.
    pools: dict[str, int]  # So many of the ready steps of each, in order of right.
    queues: Sequence[str] = ()  # Empty means all.
    shunned: Collection[str] = ()  # Handlers whose steps are not taken as ready.
    avoided: Collection[int] = ()  # Steps that are taken only if they are named.
    bulk: bool = False  # Whether to take from the pools' bulk lines too. Most of the time they are empty.


class Survey(NamedTuple):
    now_us: int
    rows: list[Row]  # Of LOCKED_COLUMNS, with the named steps first.
    has_due: bool
    has_more_due: bool
    full_pools: bool  # Some pool has more ready steps than were wanted, or just as many.
    firsts: list[int]  # The first step of each line, whether or not it could be locked.
    is_gate_due: bool
    has_mail: bool
    has_bulk: bool
    next_wake_us: int | None  # When a step or a gate next falls due.


class _Shape(NamedTuple):
    """What of `Wanted` decides the statements' text."""

    due: bool
    pools: tuple[str, ...]
    queue_count: int
    shuns: bool
    avoids: bool
    bulk: bool


class _Line(NamedTuple):
    source: str
    where: str  # With the order.
    limit: str


def survey(session: Session, wanted: Wanted) -> Survey:
    shape = _Shape(
        wanted.due, tuple(wanted.pools), len(wanted.queues), bool(wanted.shunned), bool(wanted.avoided), wanted.bulk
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
    [(now, step_wake, gate_wake, due_gate, mail, bulk, *firsts)] = session.query(_outlook_sql(shape), **params)
    rows, counts = [], Counter[str]()
    for source, *row in locked.rows:
        rows.append(tuple(row))
        counts[source] += 1
    return Survey(
        now_us=now,
        rows=rows,
        has_due=counts[_DUE] > 0,
        has_more_due=counts[_DUE] >= _MOST_DUE,
        full_pools=any(counts[name] >= most for pool, most in wanted.pools.items() for name in _names(pool, shape)),
        firsts=[first for first in firsts if first is not None],
        is_gate_due=wanted.due and due_gate is not None,
        has_mail=mail is not None,
        has_bulk=bulk is not None,
        next_wake_us=min((wake for wake in (step_wake, gate_wake) if wake is not None), default=None),
    )


def _lines(shape: _Shape) -> list[_Line]:
    allowed = " AND NOT s.id IN :avoided" if shape.avoids else ""
    lines = [_Line(_DUE, f"s.wake_us <= {_NOW}{allowed} ORDER BY s.wake_us", str(_MOST_DUE))] if shape.due else []
    if shape.shuns:
        allowed += " AND NOT s.handler IN :shunned"
    for pool in shape.pools:
        # Every worker delivers signals, whatever its queues.
        queues = [f" AND s.queue = :queue_{number}" for number in range(shape.queue_count) if pool != Pool.SIGNAL]
        for name, queue in product(_names(pool, shape), queues or [""]):
            where = f"s.ready IS TRUE AND s.pool = '{name}'{queue}{allowed} ORDER BY s.priority DESC, s.served_us"
            lines.append(_Line(name, where, f":most_{pool}"))
    return lines


def _names(pool: str, shape: _Shape) -> list[str]:
    """The values of `Step.pool` that are served from this pool."""
    return [pool, BULK_LINES[pool]] if shape.bulk and pool in BULK_LINES else [pool]


@lru_cache(maxsize=64)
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


@lru_cache(maxsize=64)
def _outlook_sql(shape: _Shape) -> str:
    """One row, in the order in which `survey` unpacks it."""
    parts = [
        "NOW_US",
        f"(SELECT wake_us FROM {STEPS} WHERE wake_us > {_NOW} ORDER BY wake_us LIMIT 1)",
        f"(SELECT line_us FROM {RATES} WHERE line_us > 0 AND line_us > {_NOW} ORDER BY line_us LIMIT 1)",
        f"(SELECT line_us FROM {RATES} WHERE line_us > 0 AND line_us <= {_NOW} ORDER BY line_us LIMIT 1)",
        f"(SELECT id FROM {INBOX} ORDER BY id LIMIT 1)",
        f"(SELECT priority FROM {STEPS} WHERE ready IS TRUE AND pool IN {tuple(BULK_LINES.values())} LIMIT 1)",
        *(f"(SELECT s.id FROM {STEPS_WITH_RUNS} WHERE {line.where} LIMIT 1)" for line in _lines(shape)),
    ]
    return f"SELECT {', '.join(parts)}"

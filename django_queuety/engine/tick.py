"""A worker's one transaction: record what has ended, move runs on, and claim more.

Its number of statements does not depend on how many runs or jobs it handles.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from django_queuety.db import Session
from django_queuety.engine.advance import advance
from django_queuety.engine.cache import ContentsCache
from django_queuety.engine.changes import LOCKED_COLUMNS, Changes, Setback
from django_queuety.engine.claim import Demand, claim
from django_queuety.engine.messages import Claim, Reports, StepView
from django_queuety.engine.record import record
from django_queuety.engine.rows import RUN_COLUMNS, STEP_COLUMNS, STEPS, STEPS_WITH_RUNS, RunRow
from django_queuety.engine.schedule import finish
from django_queuety.vocabulary import Pool, StepStatus

_WAKE_LIMIT = 200
_WAIT = f"SELECT 1 FROM {STEPS_WITH_RUNS} WHERE s.id = :step FOR NO KEY UPDATE OF w, s"


@dataclass(slots=True)
class Tick:
    """What a tick did, and what its worker should do next."""

    claims: list[Claim] = field(default_factory=list)
    unrecorded: Reports = field(default_factory=dict)  # Another transaction had their runs.
    contended: int | None = None  # A step that was wanted, but whose run another transaction had.
    again: bool = False  # More work may be ready now.
    wake_in_us: int | None = None  # When some step next falls due.
    views: dict[int, StepView] = field(default_factory=dict)
    setbacks: list[Setback] = field(default_factory=list)
    ended_runs: list[RunRow] = field(default_factory=list)


class Engine:
    def __init__(self, session: Session, worker: int, demand: Demand) -> None:
        self.session = session
        self.worker = worker
        self.demand = demand
        self.cache = ContentsCache()

    def tick(self, reports: Reports, wait_for: int | None = None) -> Tick:
        """Runs that are locked elsewhere are skipped, but for that of step `wait_for`."""
        session, limits = self.session, self.demand.step_limits()
        sql, params = self._survey(reports, limits)
        if session.single_writer and not reports:
            # Look before taking the only write lock, so that an idle worker never holds it.
            rows = session.query(sql, **params)
            if rows[0][-1] is None:
                return Tick(wake_in_us=rows[0][1])
        with session.transaction():
            if wait_for is not None:
                session.defer(_WAIT, step=wait_for)
            rows = session.query(sql, **params)
            now, wake_in, *wanted = rows[0][: -len(RUN_COLUMNS + STEP_COLUMNS) - 1]
            head = 2 + len(wanted)
            changes = Changes(session, now, worker=self.worker)
            changes.take((row[head:-1] for row in rows if row[-1] is not None), self.cache)
            result = self._missed(changes, reports, wanted)
            record(changes, reports)
            advance(changes)
            result.claims = claim(changes, self.demand)
            finish(changes)
            changes.write(self.cache)

        lanes = [row[-1] for row in rows]
        moved = bool(result.claims) or any(step.was_ready > step.ready for step in changes.steps.values())
        cut_short = moved and any(lanes.count(pool) >= most for pool, most in limits.items())
        result.again = changes.again or cut_short or lanes.count("wake") >= _WAKE_LIMIT
        waits = [step.wake_us - changes.now for step in changes.steps.values() if step.wake_us is not None]
        result.wake_in_us = min(waits if wake_in is None else [*waits, wake_in], default=None)
        result.setbacks, result.ended_runs = changes.setbacks, changes.ended_runs
        for step in changes.steps.values():
            result.views[step.id] = StepView(step.may_start, step.status != StepStatus.RUNNING, step.held.owners())
        return result

    def _survey(self, reports: Reports, limits: dict[str, int]) -> tuple[str, dict[str, Any]]:
        queues, shunned = self.demand.queues, list(self.demand.shunned())
        params = {
            "skew": self.session.skew_us,
            "reported": list({step_id for step_id, _ in reports}),
            "shunned": shunned,
        }
        params |= {f"queue_{number}": queue for number, queue in enumerate(queues)}
        params |= {f"most_{pool}": most for pool, most in limits.items()}
        return _survey_sql(tuple(limits), len(queues), bool(shunned)), params

    def _missed(self, changes: Changes, reports: Reports, wanted: list[int | None]) -> Tick:
        result = Tick()
        if missed := list({step_id for step_id, _ in reports} - changes.steps.keys()):
            # The results of a deleted run have nowhere to go.
            existing = {row[0] for row in self.session.query(f"SELECT id FROM {STEPS} WHERE id IN :ids", ids=missed)}
            result.unrecorded = {key: outcomes for key, outcomes in reports.items() if key[0] in existing}
        candidates = [key[0] for key in result.unrecorded] + wanted
        result.contended = next((found for found in candidates if found and found not in changes.steps), None)
        return result


@lru_cache(maxsize=64)
def _survey_sql(pools: tuple[str, ...], queue_count: int, shuns: bool) -> str:
    """Lock the steps that have results, that have fallen due, or that are first in line for a pool with room.

    Every row starts with the clock, the time to the next wake-up and the first step of each line,
    locked or not. There is always one row.
    """
    now = "NOW_US + :skew"
    lines = [("wake", f"s.wake_us <= {now} ORDER BY s.wake_us", str(_WAKE_LIMIT))]
    for pool in pools:
        queues = [f" AND s.queue = :queue_{n}" for n in range(queue_count)] if pool != Pool.SIGNAL else []
        for queue in queues or [""]:
            where = f"s.ready IS TRUE AND s.pool = '{pool}'{queue}" + (
                " AND NOT s.handler IN :shunned" if shuns else ""
            )
            lines.append((pool, f"{where} ORDER BY s.priority DESC, s.served_us", f":most_{pool}"))
    firsts = ", ".join(f"(SELECT s.id FROM {STEPS} s WHERE {where} LIMIT 1)" for _, where, _ in lines)
    sources = [("reported", "s.id IN :reported")] + [(lane, f"{where} LIMIT {most}") for lane, where, most in lines]
    locked = " UNION ALL ".join(
        f"SELECT * FROM (SELECT {LOCKED_COLUMNS}, CAST('{lane}' AS text) AS lane FROM {STEPS_WITH_RUNS}"
        f" WHERE {where} FOR NO KEY UPDATE OF w, s SKIP LOCKED) source"
        for lane, where in sources
    )
    wake_in = f"(SELECT wake_us - ({now}) FROM {STEPS} WHERE wake_us > {now} ORDER BY wake_us LIMIT 1)"
    return f"SELECT NOW_US, {wake_in}, {firsts}, locked.* FROM (SELECT 1) one LEFT JOIN ({locked}) locked ON true"

"""Gates, which a claim must pass, and the lines of steps that wait at them.

A step that finds its gate closed joins the line: it takes the gate's key in `Step.gate`, and is neither ready nor
due. So waiting costs nothing. The gate's own row says when its next turn is. The tick that finds that time come calls
only the head of the line, in order of priority, and those steps are ready again.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Protocol

from django_queuety.db import Session
from django_queuety.db.table import Batch
from django_queuety.engine.rates import RateGate
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LOCKED_COLUMNS, LockedStep
from django_queuety.store.tables import RATES, STEPS, STEPS_WITH_RUNS

_MOST_GATES = 50  # In one tick, as is the next for each gate.
_MOST_CALLED = 200
_CONTENDED_US = 3_000  # Another transaction has the gate.
_LEAST_GAP_US = 1_000
_UNANSWERED_US = 50_000  # Others have the runs of all who were called.

_SAVED = ("id", "next_us", "line_us", "interval_us")
_SELECT = f"SELECT {RATES.columns(_SAVED)} FROM {RATES}"
_LOCK = f"{_SELECT} WHERE id IN :keys FOR NO KEY UPDATE SKIP LOCKED"
_LOCK_DUE = (
    f"{_SELECT} WHERE line_us > 0 AND line_us <= :now"
    f" ORDER BY line_us LIMIT {_MOST_GATES} FOR NO KEY UPDATE SKIP LOCKED"
)
_CREATE = (
    f"INSERT INTO {RATES} (id, next_us, line_us) SELECT :key, 0, 0"
    f" WHERE NOT EXISTS (SELECT 1 FROM {RATES} WHERE id = :key) ON CONFLICT DO NOTHING"
)
_LOCK_HEAD = (
    f"SELECT {LOCKED_COLUMNS} FROM {STEPS_WITH_RUNS} WHERE s.gate = :key"
    " ORDER BY s.priority DESC, s.served_us LIMIT :most FOR NO KEY UPDATE OF w, s SKIP LOCKED"
)
# A step joins a line only under the gate's lock, so none can slip in unseen.
_CLOSE_EMPTY_LINES = (
    f"UPDATE {RATES} SET line_us = 0 WHERE id IN :keys"
    f" AND (SELECT s.id FROM {STEPS} s WHERE s.gate = {RATES}.id LIMIT 1) IS NULL"
)
_MEND = (
    f"INSERT INTO {RATES} (id, next_us, line_us) SELECT DISTINCT gate, 0, 1 FROM {STEPS} s WHERE gate IS NOT NULL"
    f" AND NOT EXISTS (SELECT 1 FROM {RATES} WHERE id = s.gate) ON CONFLICT DO NOTHING"
)


class Gate(Protocol):
    """One key's limit, for the length of a transaction that has locked its row."""

    id: str
    line_us: int  # When the head of its line is next called.

    def places(self, now: int, most: int) -> int:
        """How many steps of its line are worth calling now."""

    def offer(self, step: LockedStep, wanted: int, now: int) -> int:
        """How many of `wanted` starts it would allow the step, if the earlier offers were all taken up."""

    def spend(self, step: LockedStep, count: int) -> None:
        """So many of the step's jobs have been claimed. It may be none."""

    def next_turn_us(self, promised: int) -> int:
        """When it next lets a start through, after those promised to steps that it has called."""


class Gates:
    """The gates that one transaction has locked."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._gates: dict[str, Gate] = {}
        self._called: dict[str, list[LockedStep]] = {}  # For each gate whose line was due.

    def call_lines(self, avoided: Collection[int]) -> None:
        """Add to the transaction the steps whose turn has come."""
        changes = self._changes
        due = self._lock(_LOCK_DUE, now=changes.now)
        places = {gate.id: gate.places(changes.now, _MOST_CALLED) for gate in due}
        wanted = [(key, count + len(avoided)) for key, count in places.items() if count]
        rows = changes.session.query_each(_LOCK_HEAD, ("key", "most"), wanted)
        called = defaultdict(list)
        for step in changes.take(rows, avoided):
            if step.gate is not None:
                called[step.gate].append(step)
                step.gate = step.not_before_us = None
        self._called = {gate.id: called[gate.id] for gate in due}

    def lock_for(self, steps: Collection[LockedStep]) -> None:
        keys = {key for step in steps if (key := step.plan.rate_key)} - self._gates.keys()
        if keys:
            self._lock(_LOCK, keys=list(keys))
        if new := sorted(keys - self._gates.keys()):
            for key in new:
                self._changes.session.defer(_CREATE, key=key)
            self._lock(_LOCK, keys=new)

    def _lock(self, sql: str, **params: object) -> list[Gate]:
        gates = [RateGate(*row) for row in self._changes.session.query(sql, **params)]
        for gate in gates:
            gate.begin(self._changes.now)
            self._gates[gate.id] = gate
        return list(gates)

    def offer(self, step: LockedStep, wanted: int) -> int:
        if step.plan.rate_key is None:
            return wanted
        gate = self._gates.get(step.plan.rate_key)
        return 0 if gate is None else gate.offer(step, wanted, self._changes.now)

    def spend(self, step: LockedStep, count: int) -> None:
        if gate := self._gates.get(step.plan.rate_key or ""):
            gate.spend(step, count)

    def queue_up(self, step: LockedStep) -> None:
        """The step has more to start. If its gate is closed for now, it joins the line."""
        if step.plan.rate_key is None:
            return
        gate, now = self._gates.get(step.plan.rate_key), self._changes.now
        if gate is None:
            step.not_before_us = now + _CONTENDED_US
        elif (turn := gate.next_turn_us(0)) > now:
            step.gate, step.not_before_us = gate.id, turn
            gate.line_us = turn

    def write(self) -> int | None:
        """Call it after the steps have been written. Returns when the first of these lines is next due."""
        if not self._gates:
            return None
        session, now = self._changes.session, self._changes.now
        for key, called in self._called.items():
            gate = self._gates[key]
            turn = gate.next_turn_us(promised=sum(step.ready and not step.running for step in called))
            is_unanswered = not called and turn <= now
            gate.line_us = now + _UNANSWERED_US if is_unanswered else max(turn, now + _LEAST_GAP_US)
        rows = [tuple(getattr(gate, name) for name in _SAVED) for gate in self._gates.values()]
        session.update(Batch(RATES, _SAVED, rows))
        if self._called:
            session.defer(_CLOSE_EMPTY_LINES, keys=list(self._called))
        return min((gate.line_us for gate in self._gates.values() if gate.line_us > now), default=None)


def mend_lines(session: Session) -> None:
    """Give a row to each gate that has a line but no row, as after loading runs without their rate limits."""
    with session.transaction():
        session.defer(_MEND)

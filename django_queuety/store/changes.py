"""The rows that one transaction holds, and the writes that it owes."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Self

from django.db import IntegrityError

from django_queuety import codec
from django_queuety.db import Session
from django_queuety.db.table import Batch, Pairs, Row
from django_queuety.store import rows
from django_queuety.store.cache import ContentsCache
from django_queuety.store.contents import NOT_READ, Contents
from django_queuety.store.inbox import Outbox
from django_queuety.store.jobs import Jobs
from django_queuety.store.rows import LockedRun, LockedStep
from django_queuety.store.tables import RUNS, STEPS
from django_queuety.units import monotonic_us
from django_queuety.vocabulary import ENDED_CHANNEL, LIVE, WORK_CHANNEL, WORK_READY, UndoStatus

# One transaction reads this much state at most, or else one run's. So its memory does not depend on what is due.
_MOST_BYTES = 16 * 1024 * 1024
_MOST_NAMED_RUNS = 300  # A notification holds 8,000 bytes.

_NEW_RUN = tuple(name for name in RUNS.fields if name != "id")
_NEW_FIRST_STEP = tuple(name for name in STEPS.fields if name not in ("id", "workflow_id"))


class Changes:
    def __init__(
        self, session: Session, now: int, *, worker: int | None = None, cache: ContentsCache | None = None
    ) -> None:
        self.session = session
        self.now = now + session.skew_us
        self.clock_offset = self.now - monotonic_us()  # From this machine's monotonic clock to the database's.
        self.worker = worker  # None outside a worker.
        self.runs: dict[int, LockedRun] = {}
        self.steps: dict[int, LockedStep] = {}
        self.steps_of: defaultdict[LockedRun, list[LockedStep]] = defaultdict(list)  # Those with no id yet too.
        self.jobs = Jobs(session)
        self.outbox = Outbox(session, self.now)

        self.hints: set[str] = set()  # For the workers, after the commit.
        self.again = False  # It has made work that it cannot claim itself.
        self.put_off: set[int] = set()  # Steps that were locked, but whose states did not fit in this transaction.
        self.ended_runs: list[LockedRun] = []
        self.children_started = 0

        self._cache = cache
        self._bytes_held = 0
        self._unnumbered: list[LockedStep] = []
        self._first_steps: list[LockedStep] = []  # Of new runs.
        self._knows_clock = True

    @classmethod
    def without_clock(cls, session: Session) -> Self:
        """For starting runs in a single statement. Its `now` is 0, and the database adds its clock to each moment."""
        changes = cls(session, 0)
        changes._knows_clock = False
        return changes

    def take(self, locked: Iterable[Row], avoided: Collection[int] = ()) -> list[LockedStep]:
        """Adopt rows of `rows.LOCKED_COLUMNS`, the most urgent first. Returns the steps that it now holds."""
        taken, fresh = [], []
        unread: dict[int, LockedRun] = {}
        for run_values, step_values in map(rows.split_locked, locked):
            step = LockedStep(*step_values)
            if step.id in avoided:
                continue
            if step.id not in self.steps:
                step.run = self.runs.get(step.workflow_id) or _stored_run(run_values)
                if not self._make_room(step, unread):
                    self.put_off.add(step.id)
                    continue
                step.saved = rows.saved_step_values(step)
                self.steps[step.id], self.runs[step.workflow_id] = step, step.run
                self.steps_of[step.run].append(step)
                fresh.append(step)
            taken.append(self.steps[step.id])
        if unread:
            sql = f"SELECT id, definition, stored_state FROM {RUNS} WHERE id IN :ids"
            for run_id, definition, state in self.session.query(sql, ids=list(unread)):
                unread[run_id].contents = Contents.read(definition, state)
        for step in fresh:
            step.bind()
        return taken

    def _make_room(self, step: LockedStep, unread: dict[int, LockedRun]) -> bool:
        """Find the step's contents in the cache, or add its run to those to read. False if it is too much to read."""
        run = step.run
        if run.contents is not NOT_READ or run.id in unread or not step.needs_contents:
            return True
        if self._cache and (cached := self._cache.get(run)):
            run.contents = cached
            return True
        if not self.has_room_for(step.state_bytes or 0):
            return False
        unread[run.id] = run
        return True

    @property
    def room_in_bytes(self) -> int:
        return max(0, _MOST_BYTES - self._bytes_held)

    def has_room_for(self, size: int) -> bool:
        """Whether the transaction may take so many more bytes into memory. If so, they are counted."""
        if self._bytes_held and size and self._bytes_held + size > _MOST_BYTES:
            return False
        self._bytes_held += size
        return True

    def current_step(self, run: LockedRun) -> LockedStep:
        """The step that the run is at. The transaction must hold it."""
        return next(step for step in reversed(self.steps_of[run]) if step.number == run.current_number)

    def add_step(self, step: LockedStep) -> None:
        """It joins `steps` once `number_steps` has given it an id."""
        self._unnumbered.append(step)
        self.steps_of[step.run].append(step)

    def number_steps(self) -> list[LockedStep]:
        """Give ids to the steps that were added since the last call, and return them."""
        steps, self._unnumbered = self._unnumbered, []
        if steps:
            for step, step_id in zip(steps, self.session.new_ids(STEPS, len(steps)), strict=True):
                step.id = step_id
                self.steps[step_id] = step
        return steps

    def add_run(self, first_step: LockedStep) -> None:
        """`write` gives the step's run its id. The id stays 0 if another run holds one of its keys."""
        self._first_steps.append(first_step)

    def write(self) -> None:
        assert not self._unnumbered
        self.jobs.write()
        self._write_steps()
        self._write_runs()
        if self._first_steps:
            self._write_new_runs()
        if self.outbox.write():
            self.hints.add(WORK_READY)
            self.again = True
        if self._cache:
            self._update_cache(self._cache)
        for hint in self.hints:
            self.session.notify(WORK_CHANNEL, hint)
        if self.ended_runs:
            named = self.ended_runs if len(self.ended_runs) <= _MOST_NAMED_RUNS else []
            self.session.notify(ENDED_CHANNEL, ",".join(str(run.id) for run in named))

    def _write_steps(self) -> None:
        created, changed = [], []
        for step in self.steps.values():
            step.leases, step.stopping = step.live_leases.dump(), step.stopping_leases.dump() or None
            step.busy = step.has_handlers_running
            if not step.saved:
                created.append(rows.all_step_values(step))
            elif (values := rows.saved_step_values(step)) != step.saved:
                changed.append(values)
        if changed:
            self.session.update(Batch(STEPS, rows.STEP_SAVED, changed))
        if created:
            self.session.insert(Batch(STEPS, rows.STEP_READ, created))

    def _write_runs(self) -> None:
        groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
        for run in self.runs.values():
            if run.state_changed:
                run.stored_state = codec.join_state(run.contents.state)
            values = rows.saved_run_values(run)
            assigned = tuple(name for name in rows.RUN_UNREAD if hasattr(run, name))
            if assigned or values != run.saved:
                groups[assigned].append(values + self._to_columns(run, assigned))
        for assigned, group in groups.items():
            self.session.update(Batch(RUNS, rows.RUN_SAVED + assigned, group))

    def _write_new_runs(self) -> None:
        steps = self._first_steps
        runs = Batch(RUNS, _NEW_RUN, [self._to_columns(step.run, _NEW_RUN) for step in steps])
        firsts = Batch(STEPS, _NEW_FIRST_STEP, [self._to_columns(step, _NEW_FIRST_STEP) for step in steps])
        ids = self.session.insert_pairs(Pairs(runs, firsts, "workflow_id", "uid", from_now=not self._knows_clock))
        for step in steps:
            step.run.id = ids.get(step.run.uid, 0)
            if step.run.parent_id is not None and not step.run.id:
                raise IntegrityError("A child run's id is taken, or its branch has a child already.")
            if self._cache:
                self._cache.keep(step.run, in_hand=False)

    def _to_columns(self, row: LockedRun | LockedStep, names: tuple[str, ...]) -> Row:
        values = [getattr(row, name) for name in names]
        return tuple([self.session.to_column(value) if isinstance(value, datetime) else value for value in values])

    def _update_cache(self, cache: ContentsCache) -> None:
        in_hand = {step.run for step in self.steps.values() if self.worker in step.live_leases.owners().values()}
        for run in self.runs.values():
            if run.status not in LIVE and not run.cleanup and run.undo_status != UndoStatus.RUNNING:
                cache.drop(run.id)
            elif run.contents is not NOT_READ:
                cache.keep(run, in_hand=run in in_hand)


def _stored_run(values: Row) -> LockedRun:
    run = LockedRun(*values)
    run.saved = rows.saved_run_values(run)
    return run

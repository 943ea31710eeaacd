"""The rows that one transaction holds, and the writes that it owes."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from django_queuety import codec
from django_queuety.db import Session
from django_queuety.db.session import Row
from django_queuety.engine import rows
from django_queuety.engine.cache import ContentsCache
from django_queuety.engine.messages import Failure
from django_queuety.engine.rows import ATTEMPTS, JOBS, RUNS, STEPS, RunRow, StepRow
from django_queuety.units import monotonic_us
from django_queuety.vocabulary import ENDED_CHANNEL, LIVE, WORK_CHANNEL, JobStatus, StepKind

# What `Changes.take` expects in each row.
LOCKED_COLUMNS = ", ".join(
    [f"w.{name} AS run_{name}" for name in rows.RUN_COLUMNS] + [f"s.{name}" for name in rows.STEP_COLUMNS]
)

_MAX_NAMED_RUNS = 300  # A notification holds 8,000 bytes.


class JobRow(NamedTuple):
    """The columns that an attempt without success rewrites."""

    id: int
    status: str
    failures: int
    losses: int
    deferrals: int
    interruptions: int
    abandonments: int
    error_type: str
    error_message: str
    due_us: int | None = None
    cause: int | None = None
    started_us: int | None = None
    finished_us: int | None = None


class AttemptRow(NamedTuple):
    step_id: int
    job_id: int
    number: int
    counted: bool
    worker_id: int | None
    error_type: str
    error_message: str
    place: str
    traceback: str
    started_us: int | None
    finished_us: int


class Dismissal(NamedTuple):
    """Jobs that all end the same way, with no attempt of their own to record."""

    ids: list[int]
    requeued_of: list[int]  # Steps, whose jobs that wait to run again are meant too.


class Setback(NamedTuple):
    """A job's failure, for the worker's log."""

    step: StepRow
    branch: int
    failure: Failure
    final: bool


class Changes:
    def __init__(self, session: Session, now: int, *, worker: int | None = None) -> None:
        self.session = session
        self.now = now + session.skew_us
        self.clock_offset = self.now - monotonic_us()  # From this machine's monotonic clock to the database's.
        self.worker = worker  # None outside a worker.
        self.runs: dict[int, RunRow] = {}
        self.steps: dict[int, StepRow] = {}

        self.started_jobs: list[Row] = []  # New rows, born claimed: id, step, index, token, item.
        self.idle_jobs: list[Row] = []  # Other new rows: id, step, index, status, item.
        self.claimed_jobs: list[Row] = []  # id, token.
        self.succeeded_jobs: list[Row] = []  # id, output, start, finish.
        self.rewritten_jobs: list[JobRow] = []
        self.attempts: list[AttemptRow] = []
        self._dismissals: dict[tuple[tuple[str, object], ...], Dismissal] = {}

        self.hints: set[str] = set()
        self.again = False  # It has made work that it cannot claim itself.
        self.setbacks: list[Setback] = []
        self.ended_runs: list[RunRow] = []

    def take(self, locked: Iterable[Row], cache: ContentsCache) -> None:
        """Adopt rows of LOCKED_COLUMNS."""
        split = len(rows.RUN_COLUMNS)
        taken = []
        for row in locked:
            if row[split] not in self.steps:
                run = self.runs.get(row[0])
                if run is None:
                    run = self.runs[row[0]] = RunRow(*row[:split])
                    run.saved = rows.run_values(run)
                step = self.steps[row[split]] = StepRow(run, *row[split:])
                step.saved = rows.step_values(step)
                taken.append(step)
        cache.fill(self.session, {step.run for step in taken if step.kind != StepKind.SIGNAL})
        for step in taken:
            step.bind()

    def add(self, step: StepRow) -> None:
        step.id = self.session.new_id(STEPS)
        self.steps[step.id] = step

    def dismissal(self, **columns: object) -> Dismissal:
        """Where to name the jobs that end with these values."""
        return self._dismissals.setdefault(tuple(columns.items()), Dismissal([], []))

    def write_jobs(self) -> None:
        """Pass the job writes so far to the session, so that the next statement sees them."""
        session, running = self.session, JobStatus.RUNNING.value
        if self.succeeded_jobs:
            columns = ("id", "stored_output", "started_us", "finished_us")
            status = JobStatus.SUCCEEDED.value
            session.update(JOBS, columns, self.succeeded_jobs, status=status, error_type="", error_message="")
        if self.rewritten_jobs:
            session.update(JOBS, JobRow._fields, self.rewritten_jobs)
        if self.attempts:
            session.insert(ATTEMPTS, AttemptRow._fields, self.attempts)
        claim = {"status": running, "worker_id": self.worker, "started_us": self.now}
        if self.claimed_jobs:
            session.update(JOBS, ("id", "token"), self.claimed_jobs, due_us=None, finished_us=None, **claim)
        if self.started_jobs:
            session.insert(JOBS, ("id", "step_id", "index", "token", "stored_item"), self.started_jobs, **claim)
        if self.idle_jobs:
            session.insert(JOBS, ("id", "step_id", "index", "status", "stored_item"), self.idle_jobs)
        for values, dismissal in self._dismissals.items():
            sql = f"UPDATE {JOBS} SET due_us = NULL, {', '.join(f'{name} = :{name}' for name, _ in values)} WHERE "
            for where, ids in zip(("id IN :ids", "step_id IN :ids AND due_us IS NOT NULL"), dismissal, strict=True):
                if ids:
                    session.defer(sql + where, ids=ids, **dict(values))
        self._dismissals = {}
        self.started_jobs, self.idle_jobs, self.claimed_jobs = [], [], []
        self.succeeded_jobs, self.rewritten_jobs, self.attempts = [], [], []

    def write(self, cache: ContentsCache) -> None:
        self.write_jobs()
        self._write_steps()
        self._write_runs()
        for run in self.runs.values():
            if run.status not in LIVE and not run.cleanup:
                cache.drop(run.id)
            elif hasattr(run, "contents"):
                cache.keep(run)
        for hint in self.hints:
            self.session.notify(WORK_CHANNEL, hint)
        if self.ended_runs:
            named = self.ended_runs if len(self.ended_runs) <= _MAX_NAMED_RUNS else []
            self.session.notify(ENDED_CHANNEL, ",".join(str(run.id) for run in named))

    def _write_steps(self) -> None:
        created, changed = [], []
        for step in self.steps.values():
            step.leases, step.busy = step.held.dump(), step.running > 0
            if not step.saved:
                created.append(rows.new_step_values(step))
            elif (values := rows.step_values(step)) != step.saved:
                changed.append(values)
        if changed:
            self.session.update(STEPS, rows.STEP_CHANGING, changed)
        if created:
            self.session.insert(STEPS, rows.STEP_NEW, created)

    def _write_runs(self) -> None:
        groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
        for run in self.runs.values():
            values = rows.run_values(run)
            if values != run.saved or run.extra:
                if "stored_state" in run.extra:
                    run.extra["stored_state"] = codec.join_state(run.contents.state)
                extra = (self.session.to_column(v) if isinstance(v, datetime) else v for v in run.extra.values())
                groups[tuple(run.extra)].append((*values, *extra))
        for names, group in groups.items():
            self.session.update(RUNS, rows.RUN_CHANGING + names, group)

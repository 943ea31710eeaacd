"""One transaction's reads and writes of job rows.

Writes of the same shape gather into one statement, for any number of steps. A read first passes on the writes so far,
so it always sees them. Between two calls of `write`, no two updates of a job by its id may set the same column.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from django_queuety import job_ids
from django_queuety.codec.aggregates import BranchFailure, BranchResult
from django_queuety.db import Session
from django_queuety.db.table import Batch, Row
from django_queuety.models.results import FAILURES, RESULTS
from django_queuety.store.rows import LockedStep
from django_queuety.store.tables import ATTEMPTS, JOBS
from django_queuety.vocabulary import JobStatus


class JobRow(NamedTuple):
    """What an attempt without success reads and rewrites."""

    id: int
    status: str
    failures: int
    losses: int
    deferrals: int
    interruptions: int
    abandonments: int
    suspicion: int | None
    has_run: bool | None
    error_type: str
    error_message: str
    due_us: int | None
    cause: int | None
    worker_id: int | None
    started_us: int | None
    finished_us: int | None
    stored_output: str | None  # That of an atomic handler that has committed, or a late one kept for an undo.


class RequeuedJob(NamedTuple):
    """What a claim reads of a job that waits to run again."""

    id: int
    due_us: int
    failures: int
    losses: int
    suspicion: int | None
    stored_item: str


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
    finished_us: int | None


# The lock makes an atomic handler that is about to commit either finish first or be refused.
_LOCK = f"SELECT {JOBS.columns(JobRow._fields)} FROM {JOBS} WHERE id IN :ids FOR NO KEY UPDATE"
_REQUEUED = (
    f"SELECT {JOBS.columns(RequeuedJob._fields)} FROM {JOBS}"
    " WHERE step_id = :step AND due_us IS NOT NULL ORDER BY due_us, id LIMIT :most"
)
_RETRY = (
    f"UPDATE {JOBS} SET status = 'pending', due_us = :now, cause = NULL, failures = 0, deferrals = 0,"
    " interruptions = 0, abandonments = 0, suspicion = NULL,"
    " losses = CASE WHEN losses < :losses THEN 0 ELSE :losses END WHERE step_id IN :steps"
)
_RETRIED_JOBS = ("due_us IS NOT NULL", "id >= :first AND id <= :last AND cause IS NOT NULL")

_LARGE_LEASE = 500  # A tick claims too few jobs to have more than three of them.

_Retry = tuple[int, int]  # The moment, and the losses to keep.
_Values = tuple[tuple[str, object], ...]  # Attributes whose value all the rows of a statement share.
_Batches = defaultdict[tuple[tuple[str, ...], _Values], list[Row]]


class Jobs:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._inserts: _Batches = defaultdict(list)
        self._updates: _Batches = defaultdict(list)
        self._requeued_updates: defaultdict[_Values, list[int]] = defaultdict(list)  # Ids of steps.
        self._attempts: list[Row] = []
        self._retried: defaultdict[_Retry, list[int]] = defaultdict(list)  # Ids of steps.

    def insert(self, attributes: tuple[str, ...], rows: Iterable[Row], **same: object) -> None:
        self._inserts[attributes, tuple(same.items())] += rows

    def insert_for_lease(self, rows: list[tuple[int, int, str]], step_id: int, token: int, **same: object) -> None:
        """Each row has a job's id, index and item. A large lease gets its own statement, which says the rest once."""
        own = ("id", "index", "stored_item")
        if len(rows) >= _LARGE_LEASE:
            self.insert(own, rows, step_id=step_id, token=token, **same)
        else:
            self.insert((*own, "step_id", "token"), [(*row, step_id, token) for row in rows], **same)

    def update(self, attributes: tuple[str, ...], rows: Iterable[Row], **same: object) -> None:
        """Each row starts with the job's id."""
        self._updates[attributes, tuple(same.items())] += rows

    def update_all(self, ids: Iterable[int], **same: object) -> None:
        self.update(("id",), zip(ids), **same)

    def requeued_indexes(self, step: LockedStep) -> list[int]:
        """The branches that wait to run again."""
        self.write()
        rows = self._session.query(f"SELECT id FROM {JOBS} WHERE step_id = :step AND due_us IS NOT NULL", step=step.id)
        return [job_ids.index_of(job_id) for (job_id,) in rows]

    def update_requeued(self, step: LockedStep, **same: object) -> None:
        """Update every job of the step that waits to run again, also those that this transaction has requeued."""
        self._requeued_updates[tuple(same.items())].append(step.id)

    def retry(self, step: LockedStep, now: int, kept_losses: int) -> None:
        """Make its failed and requeued jobs due, with fresh budgets. One with `kept_losses` or more keeps so many."""
        self._retried[now, kept_losses].append(step.id)

    def rewrite(self, job: JobRow) -> None:
        self.update(JobRow._fields, [job])

    def add_attempt(self, attempt: AttemptRow) -> None:
        self._attempts.append(attempt)

    def lock(self, ids: list[int]) -> dict[int, JobRow]:
        if not ids:
            return {}
        self.write()
        return {job.id: job for job in map(JobRow._make, self._session.query(_LOCK, ids=ids))}

    def requeued(self, most: dict[LockedStep, int]) -> dict[int, list[RequeuedJob]]:
        """By step id, so many of its jobs that wait to run again, in the order in which they fall due."""
        rows = self.read_each(_REQUEUED, ("step", "most"), [(step.id, count) for step, count in most.items()])
        return {step.id: list(map(RequeuedJob._make, rows[step.id])) for step in most}

    def results(self, steps: list[LockedStep]) -> dict[int, list[BranchResult]]:
        """By step id."""
        rows = self.read_each(RESULTS, ("first", "stop"), [_rows_of(step) for step in steps])
        return {step.id: list(map(BranchResult._make, rows[step.id])) for step in steps}

    def failures(self, most: dict[LockedStep, int]) -> dict[int, list[BranchFailure]]:
        """By step id, so many of its first failures."""
        wanted = [(*_rows_of(step), count) for step, count in most.items()]
        rows = self.read_each(f"{FAILURES} LIMIT :most", ("first", "stop", "most"), wanted)
        return {step.id: list(map(BranchFailure._make, rows[step.id])) for step in most}

    def read_each(self, sql: str, names: tuple[str, ...], wanted: list[Row]) -> dict[int, list[Row]]:
        """By step id. Each row must start with the job's id."""
        found: dict[int, list[Row]] = defaultdict(list)
        if wanted:
            self.write()
            for row in self._session.query_each(sql, names, wanted):
                job_id, *_ = row
                found[job_ids.step_of(job_id)].append(row)
        return found

    def write(self) -> None:
        """Pass the writes so far to the session. Rows come to exist first, and updates of whole steps come last."""
        session = self._session
        for send, batches in ((session.insert, self._inserts), (session.update, self._updates)):
            for (attributes, same), rows in batches.items():
                if rows:
                    send(Batch(JOBS, attributes, rows), **dict(same))
            batches.clear()
        for same, steps in self._requeued_updates.items():
            changes = ", ".join(f"{JOBS.column(name)} = :{name}" for name, _ in same)
            sql = f"UPDATE {JOBS} SET {changes} WHERE step_id IN :steps AND due_us IS NOT NULL"
            session.defer(sql, steps=steps, **dict(same))
        self._requeued_updates.clear()
        for (now, kept_losses), steps in self._retried.items():
            span = {"first": job_ids.first_of(min(steps)), "last": job_ids.last_of(max(steps))}
            for which in _RETRIED_JOBS:
                session.defer(f"{_RETRY} AND {which}", steps=steps, now=now, losses=kept_losses, **span)
        self._retried.clear()
        if self._attempts:
            session.insert(Batch(ATTEMPTS, AttemptRow._fields, self._attempts))
            self._attempts = []

    def requeue_running(self, step: LockedStep, now: int) -> None:
        """Make due every job that its own row says is running, for a step whose leases are lost."""
        self.write()
        first, stop = _rows_of(step)
        self._session.defer(
            f"UPDATE {JOBS} SET status = :pending, due_us = :now"
            " WHERE id >= :first AND id < :stop AND status = :running",
            pending=JobStatus.PENDING.value,
            running=JobStatus.RUNNING.value,
            now=now,
            first=first,
            stop=stop,
        )


def _rows_of(step: LockedStep) -> tuple[int, int]:
    """The id of its first job, and the id after that of its last with a row."""
    return step.job_id(0), step.job_id(step.expanded)

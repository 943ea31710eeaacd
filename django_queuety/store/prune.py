"""Deleting ended runs, in transactions that stay short however wide a run is.

A run disappears at once: one transaction, under its lock, deletes its row and its steps, and leaves a `Tombstone`
for each step that has jobs. Nothing can reach those jobs after that, so `sweep` removes them at leisure, and
whichever deletion comes next finishes one that was interrupted.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from django.db import IntegrityError, OperationalError
from django.db.models import Exists, OuterRef, Q, QuerySet

from django_queuety import job_ids
from django_queuety.db import Session
from django_queuety.db.table import Table
from django_queuety.models import Step, Tombstone, Workflow
from django_queuety.store.tables import ATTEMPTS, JOBS, RATES, RUNS, STEPS
from django_queuety.units import SECOND
from django_queuety.vocabulary import DELETABLE, Cleanup, StepStatus

T = TypeVar("T")

TOMBSTONES = Table(Tombstone)

BATCH_RUNS = 500
BATCH_ROWS = 5_000
_LOCK_PATIENCE_SECONDS = 60
_IDLE_RATE_US = 86_400 * SECOND

# A run that someone else has locked is being changed. Waiting for it, with others in hand, could deadlock.
_LOCK = f"SELECT id FROM {RUNS} WHERE id IN :ids FOR NO KEY UPDATE SKIP LOCKED"
_BURY = (
    f"INSERT INTO {TOMBSTONES} (step_id, jobs) SELECT id, expanded FROM {STEPS} WHERE workflow_id IN :ids"
    " AND expanded > 0 ON CONFLICT (step_id) DO UPDATE SET jobs = excluded.jobs"
)
# A restore may have put the step back, and its jobs with it.
_NEXT_TOMBSTONES = (
    f"SELECT step_id, CASE WHEN EXISTS (SELECT 1 FROM {STEPS} s WHERE s.id = t.step_id) THEN 0 ELSE jobs END"
    f" FROM {TOMBSTONES} t ORDER BY step_id DESC LIMIT :most FOR NO KEY UPDATE SKIP LOCKED"
)
_FORGET_RATES = (
    f"DELETE FROM {RATES} WHERE id IN (SELECT id FROM {RATES} WHERE next_us < NOW_US - :idle"
    " AND line_us <= 0 LIMIT :most FOR NO KEY UPDATE SKIP LOCKED) RETURNING id"
)


class Deleted(NamedTuple):
    """What one transaction removed."""

    runs: list[int]
    jobs: int


def deletable(runs: QuerySet[Workflow]) -> QuerySet[Workflow]:
    """Those that have ended, with no branch running and no signal or `on_failure` job still to come."""
    steps = Step.every.filter(workflow=OuterRef("pk"))
    unfinished = steps.filter(Q(status=StepStatus.RUNNING) | Q(busy=True))
    return runs.filter(status__in=DELETABLE).filter(~Exists(unfinished), cleanup=Cleanup.NONE.value)


def delete_runs(session: Session, run_ids: Iterable[int]) -> list[int]:
    """Delete those of these runs that are `deletable`, and return their ids."""
    runs, ids = Workflow.objects, sorted(run_ids)
    deleted = []
    for first in range(0, len(ids), BATCH_RUNS):
        for batch in prune(session, runs.filter(pk__in=ids[first : first + BATCH_RUNS])):
            deleted += batch.runs
    return deleted


def prune(session: Session, runs: QuerySet[Workflow]) -> Iterator[Deleted]:
    """Delete the `deletable` among `runs`, and yield after each transaction."""
    runs, after = deletable(runs), 0
    yield from sweep(session)
    while ids := _patiently(session, partial(_next_ids, runs, after)):
        after = ids[-1]
        yield Deleted(_bury_unprotected(session, runs, ids), 0)
        yield from sweep(session)


def sweep(session: Session) -> Iterator[Deleted]:
    """Delete the tombstones, with their jobs and attempts."""
    while (jobs := _write(session, partial(_sweep_some, session))) is not None:
        yield Deleted([], jobs)


def forget_idle_rates(session: Session) -> None:
    """A key without a row starts afresh, exactly as one that has been idle does."""
    while _write(session, partial(session.query, _FORGET_RATES, idle=_IDLE_RATE_US, most=BATCH_ROWS)):
        pass


def _next_ids(runs: QuerySet[Workflow], after: int) -> list[int]:
    ids, steps = [], 0
    for run_id, step_count in runs.filter(pk__gt=after).order_by("pk").values_list("pk", "step_count")[:BATCH_RUNS]:
        ids.append(run_id)
        steps += step_count
        if steps >= BATCH_ROWS:
            break
    return ids


def _bury_unprotected(session: Session, runs: QuerySet[Workflow], ids: list[int]) -> list[int]:
    """A run stays if one of the project's own rows forbids deleting it, as with `on_delete=PROTECT`."""
    try:
        return _write(session, partial(_bury, session, runs, ids))
    except IntegrityError:
        if len(ids) == 1:
            return []
    half = len(ids) // 2
    return _bury_unprotected(session, runs, ids[:half]) + _bury_unprotected(session, runs, ids[half:])


def _bury(session: Session, runs: QuerySet[Workflow], ids: list[int]) -> list[int]:
    locked = [row[0] for row in session.query(_LOCK, ids=ids)]
    # Asked again under the lock: a run may have been retried since it was chosen.
    ids = list(runs.filter(pk__in=locked).order_by("pk").values_list("pk", flat=True))
    if ids:
        session.defer(_BURY, ids=ids)
        # Without their steps, the runs take no jobs with them.
        session.query(f"DELETE FROM {STEPS} WHERE workflow_id IN :ids", ids=ids)
        # Through the ORM, which applies `on_delete` for the project's foreign keys to these runs.
        runs.model.objects.filter(pk__in=ids).only("pk").delete()
    return ids


def _sweep_some(session: Session) -> int | None:
    """The number of jobs deleted, or None if there is no tombstone left."""
    tombstones = session.query(_NEXT_TOMBSTONES, most=BATCH_ROWS)
    if not tombstones:
        return None
    jobs: list[int] = []
    emptied = []
    for step_id, count in tombstones:
        # From the last job down, so that the count always says which are left.
        first, left = job_ids.first_of(step_id), max(0, count - (BATCH_ROWS - len(jobs)))
        jobs += range(first + left, first + count)
        if left:
            session.defer(f"UPDATE {TOMBSTONES} SET jobs = :left WHERE step_id = :step", left=left, step=step_id)
            break
        emptied.append(step_id)
    session.defer(f"DELETE FROM {ATTEMPTS} WHERE job_id IN :ids", ids=jobs)
    session.defer(f"DELETE FROM {JOBS} WHERE id IN :ids", ids=jobs)
    session.defer(f"DELETE FROM {TOMBSTONES} WHERE step_id IN :ids", ids=emptied)
    return len(jobs)


def _write(session: Session, work: Callable[[], T]) -> T:
    def attempt() -> T:
        with session.transaction():
            session.flush()  # Takes SQLite's write lock, so that the wait for it is not counted below.
            began = time.monotonic()
            result = work()
        if session.single_writer and not session.in_transaction:
            # SQLite has no queue for its lock: others poll, and get it only if it is often free.
            time.sleep(time.monotonic() - began)
        return result

    return _patiently(session, attempt)


def _patiently(session: Session, work: Callable[[], T]) -> T:
    give_up = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while True:
        try:
            return work()
        except OperationalError as error:
            if not session.is_contention(error) or session.in_transaction or time.monotonic() > give_up:
                raise
        time.sleep(0.05)

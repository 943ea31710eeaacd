"""Deleting ended runs with their trees, in transactions that stay short however wide a run or a tree is.

A run disappears at once: one transaction, under its lock, deletes its row and its steps, and leaves a `Tombstone`
for each step that has jobs. Nothing can reach those jobs after that, so `sweep` removes them at leisure, and
whichever deletion comes next finishes one that was interrupted.

A small tree goes in one transaction. A large one goes leaves first, so that every run that is left has its parent.
Meanwhile its root has `Hold.DELETION`, which keeps anyone from retrying or undoing half a tree.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

from django.db import IntegrityError, OperationalError
from django.db.models import Count, Exists, OuterRef, Q, QuerySet, Sum
from django.db.models.deletion import Collector

from django_queuety import db, job_ids
from django_queuety.db import Session
from django_queuety.db.table import Table
from django_queuety.models import InboxEntry, Step, Tombstone, Workflow
from django_queuety.store.tables import ATTEMPTS, EVENTS, JOBS, RATES, RUNS, STEPS
from django_queuety.units import SECOND
from django_queuety.vocabulary import DELETABLE, PARKED, Cleanup, Hold, RunStatus, StepStatus, UndoStatus, Verb, Wait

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
# `send_event` takes no lock, so it can store an event while the run is being deleted.
_FORGET_EVENTS = (
    f"DELETE FROM {EVENTS} WHERE id IN (SELECT id FROM {EVENTS} e WHERE read_by IS NULL"
    f" AND NOT EXISTS (SELECT 1 FROM {RUNS} w WHERE w.id = e.workflow_id) LIMIT :most) RETURNING id"
)


class Deleted(NamedTuple):
    """What one transaction removed."""

    runs: list[int]  # Children too.
    jobs: int


class _Trees(NamedTuple):
    """Some trees, and how large they are together."""

    root_ids: list[int]
    runs: int
    steps: int

    @property
    def fit(self) -> bool:
        """Whether one transaction may take them. A single run cannot be split."""
        return self.runs == 1 or (self.runs <= BATCH_RUNS and self.steps <= BATCH_ROWS)

    def joined(self, other: "_Trees") -> "_Trees":
        return _Trees(self.root_ids + other.root_ids, self.runs + other.runs, self.steps + other.steps)


def deletable(runs: QuerySet[Workflow], *, failed_undos: bool = False) -> QuerySet[Workflow]:
    """The roots among them that have ended, and whose trees have nothing left to do.

    An undo that has failed is still to be done, unless `failed_undos` gives it up.
    """
    roots = runs.filter(root_id=None, status__in=DELETABLE).filter(_is_at_rest("pk"), _is_at_rest("root_id"))
    # A child's failed undo need not show in its root, which may have gone on without that child.
    return roots if failed_undos else roots.filter(*(_has_no_failed_undo(link) for link in ("pk", "root_id")))


def _is_at_rest(link: str) -> Q:
    """No run whose field `link` is this run's id has a job, a signal, an undo or a word from its tree still to come.

    A child that is held by its parent has none of these, and neither has the parent for waiting on it.
    """
    is_active = Q(status=RunStatus.RUNNING) | Q(undo_status=UndoStatus.RUNNING) | ~Q(cleanup=Cleanup.NONE.value)
    has_jobs = (Q(status=StepStatus.RUNNING) & ~Q(waits_for=Wait.PAUSED.value)) | (Q(busy=True) & ~Q(pool=PARKED))
    theirs = Q(**{f"workflow__{link}": OuterRef("pk")})
    return Q(
        ~Exists(Workflow.objects.filter(is_active, **{link: OuterRef("pk")})),
        ~Exists(Step.every.filter(theirs, has_jobs)),
        ~Exists(InboxEntry.objects.filter(theirs).exclude(verb=Verb.LOOK.value)),
    )


def _has_no_failed_undo(link: str) -> Q:
    return Q(~Exists(Workflow.objects.filter(undo_status=UndoStatus.FAILED, **{link: OuterRef("pk")})))


def delete_runs(session: Session, run_ids: Iterable[int]) -> list[int]:
    """Delete the trees of those of these runs that an operator may delete, and return those runs' ids."""
    ids, deleted = sorted(run_ids), []
    for first in range(0, len(ids), BATCH_RUNS):
        chosen = set(ids[first : first + BATCH_RUNS])
        for batch in prune(session, Workflow.objects.filter(pk__in=chosen), failed_undos=True):
            deleted += [run_id for run_id in batch.runs if run_id in chosen]
    return deleted


def prune(session: Session, runs: QuerySet[Workflow], *, failed_undos: bool = False) -> Iterator[Deleted]:
    """Delete the trees of the `deletable` among `runs`, and yield after each transaction."""
    roots, after = deletable(runs, failed_undos=failed_undos), 0
    yield from sweep(session)
    while ids := _patiently(session, partial(_next_ids, runs, after)):
        after = ids[-1]
        for group in _groups(_patiently(session, partial(_measure, ids))):
            if group.fit:
                yield Deleted(_bury_unprotected(session, roots, group.root_ids), 0)
            else:
                [root_id] = group.root_ids
                yield from _bury_large_tree(session, runs, roots, root_id)
            yield from sweep(session)


def sweep(session: Session) -> Iterator[Deleted]:
    """Delete the tombstones, with their jobs and attempts."""
    while (jobs := _write(session, partial(_sweep_some, session))) is not None:
        yield Deleted([], jobs)


def forget_leftovers(session: Session) -> None:
    """Delete events that have no run, and idle rate keys. A key without a row starts afresh, as an idle one does."""
    for statement in (_FORGET_EVENTS, _FORGET_RATES):
        while _write(session, partial(session.query, statement, idle=_IDLE_RATE_US, most=BATCH_ROWS)):
            pass


def erase(ids: list[int], using: str) -> None:
    """Delete these runs, which may be children, and tell no parent."""
    _rows_of(ids, using).filter(question__isnull=False).update(question=None)
    # Through the ORM, which applies `on_delete` for the project's foreign keys to these runs.
    _rows_of(ids, using).delete()


def _rows_of(ids: list[int], using: str) -> QuerySet[Workflow]:
    """In a plain queryset, because that of `Workflow.objects` deletes only whole trees."""
    return QuerySet(Workflow, using=using).filter(pk__in=ids).only("pk")


def _next_ids(runs: QuerySet[Workflow], after: int) -> list[int]:
    """It does not ask `deletable` yet, because the database might then read whole tables for every batch."""
    ended_roots = runs.filter(root_id=None, status__in=DELETABLE, pk__gt=after)
    return list(ended_roots.order_by("pk").values_list("pk", flat=True)[:BATCH_RUNS])


def _measure(root_ids: list[int]) -> list[_Trees]:
    descendants = Workflow.objects.filter(root_id__in=root_ids).values_list("root_id")
    below = {root: (runs, steps) for root, runs, steps in descendants.annotate(Count("pk"), Sum("step_count"))}
    trees = []
    for root_id, own_steps in Workflow.objects.filter(pk__in=root_ids).order_by("pk").values_list("pk", "step_count"):
        runs, steps = below.get(root_id, (0, 0))
        trees.append(_Trees([root_id], 1 + runs, own_steps + steps))
    return trees


def _groups(trees: list[_Trees]) -> Iterator[_Trees]:
    """Each group fits in one transaction, or is a single tree that does not."""
    group = _Trees([], 0, 0)
    for tree in trees:
        if group.root_ids and not group.joined(tree).fit:
            yield group
            group = tree
        else:
            group = group.joined(tree)
    yield group


def _bury_unprotected(session: Session, roots: QuerySet[Workflow], ids: list[int]) -> list[int]:
    """A tree stays if one of the project's own rows forbids deleting a run of it, as with `on_delete=PROTECT`."""
    try:
        return _write(session, partial(_bury_trees, session, roots, ids))
    except IntegrityError:
        if len(ids) == 1:
            return []
    half = len(ids) // 2
    return _bury_unprotected(session, roots, ids[:half]) + _bury_unprotected(session, roots, ids[half:])


def _bury_trees(session: Session, roots: QuerySet[Workflow], ids: list[int]) -> list[int]:
    root_of = {root_id: root_id for root_id in ids}
    root_of.update(Workflow.objects.filter(root_id__in=ids).values_list("pk", "root_id"))  # type: ignore[arg-type]
    in_use = {root_of[run_id] for run_id in root_of.keys() - _lock(session, list(root_of))}
    # Asked under the locks: a run may have been retried since it was chosen.
    going = set(roots.filter(pk__in=set(ids) - in_use).values_list("pk", flat=True))
    return _bury(session, [run_id for run_id, root_id in root_of.items() if root_id in going])


def _bury_large_tree(
    session: Session, runs: QuerySet[Workflow], roots: QuerySet[Workflow], root_id: int
) -> Iterator[Deleted]:
    """It stops at a run that is in use, and a later deletion goes on from there."""
    try:
        # Nothing may go before it is known that the project protects no run of the tree.
        for ids in chain([[root_id]], _descendants(session, root_id)):
            _patiently(session, partial(_raise_if_protected, ids))
        # This reads the whole tree, so it is asked once and under no lock.
        if not _patiently(session, roots.filter(pk=root_id).exists):
            return
        for ids in _descendants(session, root_id):
            if not _write(session, partial(_bury_descendants, session, runs, root_id, ids)):
                return
            yield Deleted(ids, 0)
            yield from sweep(session)
    except IntegrityError:
        return
    yield Deleted(_bury_unprotected(session, roots, [root_id]), 0)


def _raise_if_protected(ids: list[int]) -> None:
    Collector(db.alias()).collect(_rows_of(ids, db.alias()))


def _descendants(session: Session, root_id: int) -> Iterator[list[int]]:
    """In batches, and newest first. A child is newer than its parent."""
    left = descendants = Workflow.objects.filter(root_id=root_id).order_by("-pk")
    while ids := _patiently(session, partial(_first_batch, left)):
        yield ids
        left = descendants.filter(pk__lt=ids[-1])


def _first_batch(runs: QuerySet[Workflow]) -> list[int]:
    ids, steps = [], 0
    for run_id, step_count in runs.values_list("pk", "step_count")[:BATCH_RUNS]:
        ids.append(run_id)
        steps += step_count
        if steps >= BATCH_ROWS:
            break
    return ids


def _bury_descendants(session: Session, runs: QuerySet[Workflow], root_id: int, ids: list[int]) -> bool:
    """False, with nothing changed, if the root or one of these is in use."""
    wanted = {root_id, *ids}
    root = runs.filter(pk=root_id, status__in=DELETABLE)
    at_rest = Workflow.objects.filter(_is_at_rest("pk"), pk__in=wanted)
    if _lock(session, list(wanted)) != wanted or not root.exists() or at_rest.count() < len(wanted):
        return False
    Workflow.objects.filter(pk=root_id).update(hold=Hold.DELETION.value)
    _bury(session, ids)
    return True


def _lock(session: Session, ids: list[int]) -> set[int]:
    return {run_id for (run_id,) in session.query(_LOCK, ids=ids)}


def _bury(session: Session, ids: list[int]) -> list[int]:
    if ids:
        session.defer(_BURY, ids=ids)
        # Without their steps, the runs take no jobs with them.
        session.query(f"DELETE FROM {STEPS} WHERE workflow_id IN :ids", ids=ids)
        erase(ids, db.alias())
    return sorted(ids)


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

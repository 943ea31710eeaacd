"""Deciding what to undo next.

The losers of a race are undone as soon as their handlers have stopped, while the run goes on. A run that is undone as
a whole goes through its visits newest first, one at a time, and `Workflow.undo_number` says how far it has come.
Either way, a visit's branches are handed to an undo step, which runs like any other.
"""

from collections.abc import Collection
from typing import NamedTuple

from django_queuety import job_ids
from django_queuety.engine.steps import add_undo
from django_queuety.engine.stop import abandon
from django_queuety.store.changes import Changes
from django_queuety.store.contents import NOT_READ
from django_queuety.store.rows import LOCKED_COLUMNS, LockedRun, LockedStep
from django_queuety.store.tables import JOBS, RUNS, STEPS_WITH_RUNS
from django_queuety.units import SECOND
from django_queuety.vocabulary import Hold, JobStatus, RunStatus, StepStatus, UndoMark, UndoStatus, Verb

_SLICE = 10_000  # The branches that are looked at for one undo step. A wider visit gets several, one after another.
_ALL_UNDONE = -1  # As `undo_number`. No step has a number so low.
_FOLLOWER_POLL_US = SECOND // 2

# The run's lock covers these rows.
_MARKED = f"SELECT {LOCKED_COLUMNS} FROM {STEPS_WITH_RUNS} WHERE s.workflow_id = :run AND s.undo_mark = :mark"
_NEWEST_OWED = f"{_MARKED} AND s.number <= :number ORDER BY s.number DESC LIMIT 1"
_BRANCHES = f"SELECT id, status, has_run FROM {JOBS} WHERE id >= :first AND id < :stop"
_BEING_UNDONE = (
    f"SELECT CAST(:run AS bigint) FROM {RUNS} WHERE undo_status = 'running' AND name = :name AND unique_key ="
    f" (SELECT unique_key FROM {RUNS} WHERE id = :run) AND undo_number IS NOT NULL LIMIT 1"
)


class _Turn(NamedTuple):
    """A visit whose next slice of branches is to be undone now."""

    visit: LockedStep
    first: int
    stop: int


def begin(changes: Changes, run: LockedRun) -> None:
    """Undo the run as a whole, if it has any undo. `go_on` does the work."""
    plan = run.contents.plan
    if run.is_undone or not (plan.awaits_handlers if run.status == RunStatus.CANCELLED else plan.has_undo):
        return
    run.undo_number, run.undo_status = run.step_count, UndoStatus.RUNNING.value
    step = changes.current_step(run)
    # Also with no undo of its own, the last step gets a turn, so that the earlier ones wait for its handlers to stop.
    step.undo_mark = step.undo_mark or UndoMark.OWED.value
    if step.status == StepStatus.FAILED and step.plan.has_children:  # Its children wait for a retry that cannot come.
        abandon(changes, step, JobStatus.CANCELLED)
        changes.outbox.post_to_failed_children(step, Verb.CANCEL)


def after_settling(changes: Changes, step: LockedStep) -> None:
    """Deal with the branches that a step has succeeded without."""
    if step.plan.has_children and any(one.child and one.child.plan.has_children for one in step.plan.handlers):
        changes.outbox.post_to_failed_children(step, Verb.DISMISS)
    if step.plan.has_undo and step.plan.needed and step.next_index > step.succeeded:
        step.undo_mark, step.run.undo_status = UndoMark.LOSERS.value, UndoStatus.RUNNING.value


def take_unfinished(changes: Changes, runs: Collection[LockedRun]) -> None:
    """Add to the transaction these runs' undo steps that have not succeeded, and the races with losers to undo."""
    marks = [(run.id, mark.value) for run in runs for mark in (UndoMark.ACTIVE, UndoMark.LOSERS)]
    changes.take(changes.session.query_each(_MARKED, ("run", "mark"), marks))


def go_on(changes: Changes) -> None:
    """Start the undo steps that may start now, and bring each run's `undo_status` up to date."""
    unfinished = (UndoStatus.RUNNING, UndoStatus.FAILED)
    runs = [run for run in changes.runs.values() if run.undo_status in unfinished and run.contents is not NOT_READ]
    take_unfinished(changes, runs)
    while runs:
        free = [(run.id, UndoMark.OWED.value, run.undo_number) for run in runs if _may_take_next_visit(changes, run)]
        changes.take(changes.session.query_each(_NEWEST_OWED, ("run", "mark", "number"), free))
        turns = [_turn_of(visit) for run in runs for visit in _visits_due(changes, run)]
        _open(changes, turns)
        for run in runs:
            run.undo_status = _status(changes, run).value
        # A slice may have had nothing to undo, and then the next is due at once.
        runs = list(dict.fromkeys(turn.visit.run for turn in turns))


def _marked(changes: Changes, run: LockedRun, mark: UndoMark) -> list[LockedStep]:
    return [step for step in changes.steps_of[run] if step.undo_mark == mark]


def _may_take_next_visit(changes: Changes, run: LockedRun) -> bool:
    """An undo that is running or has failed holds up the earlier ones, and so does an `on_failure` job."""
    is_busy = _marked(changes, run, UndoMark.ACTIVE) or _marked(changes, run, UndoMark.LOSERS) or run.cleanup
    return run.is_undone and not is_busy


def _next_visit(changes: Changes, run: LockedRun) -> LockedStep | None:
    assert run.undo_number is not None
    owed = [step for step in _marked(changes, run, UndoMark.OWED) if step.number <= run.undo_number]
    return max(owed, key=lambda step: step.number, default=None)


def _visits_due(changes: Changes, run: LockedRun) -> list[LockedStep]:
    visits = _marked(changes, run, UndoMark.LOSERS)
    if _may_take_next_visit(changes, run):
        if visit := _next_visit(changes, run):
            visits.append(visit)
        else:
            run.undo_number = _ALL_UNDONE
    return [visit for visit in visits if not visit.has_handlers_running]


def _turn_of(visit: LockedStep) -> _Turn:
    first = visit.undo_index or 0
    return _Turn(visit, first, min(first + _SLICE, _claimed(visit)))


def _claimed(visit: LockedStep) -> int:
    """How many of its first branches can need an undo."""
    return visit.next_index if visit.plan.has_undo or (visit.plan.undo and not visit.settled) else 0


def _open(changes: Changes, turns: list[_Turn]) -> None:
    spans = [(visit.job_id(first), visit.job_id(stop)) for visit, first, stop in turns]
    rows = changes.jobs.read_each(_BRANCHES, ("first", "stop"), spans)
    for visit, _, stop in turns:
        indexes = [job_ids.index_of(job_id) for job_id, *facts in rows[visit.id] if _needs_undo(visit, *facts)]
        if indexes:
            add_undo(changes, visit, indexes)
        visit.undo_index = stop
        if stop < _claimed(visit):
            continue
        if visit.undo_mark == UndoMark.LOSERS:
            visit.undo_mark, visit.undo_index = UndoMark.OWED.value, None
        else:
            visit.run.undo_number = visit.number - 1


def _needs_undo(visit: LockedStep, status: str, has_run: bool | None) -> bool:
    """A race that was won has its losers undone at once, and only its winners later. So none is undone twice."""
    if status == JobStatus.SUCCEEDED:
        return visit.plan.has_undo and visit.undo_mark != UndoMark.LOSERS
    if visit.settled and visit.plan.needed and visit.undo_mark != UndoMark.LOSERS:
        return False
    return bool(has_run) or visit.plan.has_children


def _status(changes: Changes, run: LockedRun) -> UndoStatus:
    statuses = {step.status for step in _marked(changes, run, UndoMark.ACTIVE)}
    if StepStatus.RUNNING in statuses or _marked(changes, run, UndoMark.LOSERS):
        return UndoStatus.RUNNING
    if statuses:
        return UndoStatus.FAILED
    return UndoStatus.RUNNING if run.undo_number not in (None, _ALL_UNDONE) else UndoStatus.DONE


def release_followers(changes: Changes, steps: list[LockedStep]) -> None:
    """Let a new run start, unless an earlier one with its `unique_key` is still being undone.

    It asks again after a moment. Nobody could reliably tell it instead, since the two runs share no lock.
    """
    held = [step for step in steps if step.run.hold == Hold.KEY]
    rows = changes.session.query_each(_BEING_UNDONE, ("run", "name"), [(step.run.id, step.run.name) for step in held])
    for step in held:
        if (step.run.id,) in rows:
            step.served_us = changes.now + _FOLLOWER_POLL_US
        else:
            step.run.hold, step.served_us = None, max(changes.now, step.started_us or 0)

"""Beginning and ending the one branch of a step that waits for a time, an event or a person."""

from typing import NamedTuple

from django_queuety import codec
from django_queuety.codec import Entries
from django_queuety.db.table import Batch
from django_queuety.engine.messages import End, Failure, LeaseKey, Outcome, Reports
from django_queuety.engine.schedule import schedule
from django_queuety.kinds.waiting import TimedOut, Waiting
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedStep
from django_queuety.store.tables import EVENTS


class _Event(NamedTuple):
    workflow_id: int
    id: int
    sent_us: int
    stored_payload: str


_OLDEST_UNREAD = (
    f"SELECT {EVENTS.columns(_Event._fields)} FROM {EVENTS}"
    " WHERE workflow_id = :run AND name = :name AND read_by IS NULL ORDER BY id LIMIT 1"
)


def begin(step: LockedStep) -> None:
    """Its time counts from when the run reached it or was retried, and not from when a worker looks."""
    kind = step.plan.kind
    assert isinstance(kind, Waiting)
    step.deadline_us = kind.due_us(step, step.served_us)


def end_waits(changes: Changes, steps: list[LockedStep]) -> Reports:
    """The outcomes of those whose event has come or whose time has run out. A run that is held keeps waiting."""
    waiting: dict[LockedStep, Waiting] = {}
    for step in steps:
        if isinstance(step.plan.kind, Waiting) and step.running:
            schedule(step, changes.now)
            if step.may_start:
                waiting[step] = step.plan.kind
    wanted = [(step.workflow_id, name) for step, kind in waiting.items() if (name := kind.event_name(step.plan))]
    rows = changes.session.query_each(_OLDEST_UNREAD, ("run", "name"), wanted)
    events = {event.workflow_id: event for event in map(_Event._make, rows)}

    reports: Reports = {}
    taken = []
    for step, kind in waiting.items():
        event, due = events.get(step.workflow_id), step.deadline_us
        if event and (due is None or event.sent_us <= due):
            taken.append((event.id, step.id))
            reports |= success(step, kind.output_for(step.plan, event.stored_payload))
        elif due is not None and due <= changes.now:
            reports |= _run_out(step, kind)
    if taken:
        changes.session.update(Batch(EVENTS, ("id", "read_by"), taken), stored_payload="")
    return reports


def _run_out(step: LockedStep, kind: Waiting) -> Reports:
    try:
        return success(step, kind.when_due(step))
    except TimedOut as timeout:
        return _report(step, Outcome(0, End.FATAL, Failure("WaitTimeout", str(timeout))))


def success(step: LockedStep, output: Entries) -> Reports:
    return _report(step, Outcome(0, End.SUCCEEDED, codec.join_state(output)))


def _report(step: LockedStep, outcome: Outcome) -> Reports:
    [token] = step.live_leases.owners()
    return {LeaseKey(step.id, token): [outcome]}

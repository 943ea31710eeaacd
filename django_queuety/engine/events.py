"""Storing an event for a run. It takes no lock of the run, so it never waits for a busy one."""

from collections.abc import Iterable, Iterator

from django_queuety import plans
from django_queuety.conf import did_you_mean
from django_queuety.db import Session
from django_queuety.definition.plan import StepPlan
from django_queuety.exceptions import InvalidTransition, QueuetyError
from django_queuety.models import Workflow
from django_queuety.store.inbox import Outbox
from django_queuety.store.tables import EVENTS, RUNS
from django_queuety.vocabulary import CANCELLABLE, WORK_CHANNEL, WORK_READY, Verb

MOST_UNREAD = 1000

_LOOK = (
    "SELECT NOW_US, status, undo_number, definition,"
    f" EXISTS (SELECT 1 FROM {EVENTS} WHERE workflow_id = :run AND idempotency_key = :key),"
    f" (SELECT count(*) FROM {EVENTS} WHERE workflow_id = :run AND read_by IS NULL) FROM {RUNS} WHERE id = :run"
)
_STORE = (
    f"INSERT INTO {EVENTS} (workflow_id, name, idempotency_key, sent_us, stored_payload)"
    " VALUES (:run, :name, :key, NOW_US + :skew, :payload) ON CONFLICT DO NOTHING RETURNING id"
)


def send(session: Session, run_id: int, name: str, payload: str, key: str | None) -> bool:
    """`payload` is a stored entry. False if the run has had an event with this key."""
    found = session.query(_LOOK, run=run_id, key=key)
    if not found:
        raise Workflow.DoesNotExist(f"Workflow run {run_id} does not exist.")
    [(now, status, undo_number, definition, is_repeat, unread)] = found
    if is_repeat:
        return False
    if status not in CANCELLABLE or undo_number is not None:  # A failed run may yet be retried, unless it is undone.
        how = status if status not in CANCELLABLE else "being undone"
        raise InvalidTransition(f"Cannot send an event to run {run_id}: it is {how}.")
    _check_name(run_id, definition, name)
    if unread >= MOST_UNREAD:
        raise QueuetyError(f"Cannot send an event to run {run_id}: it has {MOST_UNREAD:,} that it has not read.")
    with session.transaction():
        if not session.query(_STORE, run=run_id, name=name, key=key, skew=session.skew_us, payload=payload):
            return False
        outbox = Outbox(session, now)
        outbox.post(run_id, Verb.LOOK, size=len(payload))
        outbox.write()
        session.notify(WORK_CHANNEL, WORK_READY)
    return True


def steps_below(steps: Iterable[StepPlan]) -> Iterator[StepPlan]:
    """The steps of these steps' child workflows, at any depth."""
    for child in (member.child.plan for step in steps for member in step.handlers if member.child):
        yield from child.steps
        yield from steps_below(child.steps)


def _awaited(steps: Iterable[StepPlan]) -> set[str]:
    return {name for step in steps if (name := step.kind.event_name(step))}


def _check_name(run_id: int, definition: str, name: str) -> None:
    plan = plans.read_plan(definition)
    awaited = _awaited(plan.steps)
    if name not in awaited:
        hint = did_you_mean(name, sorted(awaited)) if awaited else "Its workflow has no wait_for_event step."
        if name in _awaited(steps_below(plan.steps)):
            hint = "Its child runs do. Send it to the one that it is for."
        raise ValueError(f"Run {run_id} never waits for an event named {name!r:.200}. {hint}")

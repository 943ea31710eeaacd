"""Starting runs. Each gets one row for itself and one for its first step."""

from typing import NamedTuple
from uuid import uuid4

from django.db import IntegrityError
from django.utils import timezone

from django_queuety import codec
from django_queuety.codec import Entries
from django_queuety.db import Session
from django_queuety.engine.schedule import schedule
from django_queuety.engine.steps import new_visit
from django_queuety.models import Workflow
from django_queuety.store.changes import Changes
from django_queuety.store.contents import Contents
from django_queuety.store.rows import LockedRun, LockedStep, new_revision
from django_queuety.store.tables import RUNS
from django_queuety.vocabulary import LIVE, WORK_READY, Hold, Question, RunStatus

_FEW_CHILDREN = 20  # The children of a wider step stand in `BULK_LINES`.
_BEING_UNDONE = f"SELECT 1 FROM {RUNS} WHERE undo_status = 'running' AND name = :name AND unique_key = :key LIMIT 1"


class NewRun(NamedTuple):
    name: str
    definition: str
    state: Entries
    idempotency_key: str | None = None
    unique_key: str | None = None
    delay_us: int = 0
    parent: "Parent | None" = None


class Parent(NamedTuple):
    """The branch that a new child run is."""

    step: LockedStep
    index: int  # type: ignore[assignment]  # It hides tuple.index, which nobody needs.
    token: int


def start(changes: Changes, new: NewRun) -> LockedRun:
    """Add a run to a transaction's changes. Any number of them are written in one statement."""
    run = LockedRun.blank()
    run.name, run.uid, run.status, run.revision = new.name, uuid4().hex, RunStatus.RUNNING.value, new_revision()
    run.idempotency_key, run.unique_key = new.idempotency_key, new.unique_key
    run.created_at, run.finished_at, run.error = timezone.now(), None, ""
    run.definition, run.stored_state = new.definition, codec.join_state(new.state)
    run.contents = Contents(new.definition, new.state)
    if new.parent:
        _link(run, new.parent)
    if new.unique_key and (run.contents.plan.has_undo or _is_key_being_undone(changes.session, new)):
        run.hold = Hold.KEY.value  # A worker first looks for an earlier run with the key that is being undone.

    step = new_visit(run, 0, changes.now + new.delay_us)
    step.not_before_us = step.started_us if new.delay_us else None
    schedule(step, changes.now)
    changes.add_run(step)
    changes.hints.add(WORK_READY)
    return run


def _is_key_being_undone(session: Session, new: NewRun) -> bool:
    """The earlier run may have undos although this one has none, as after a deploy."""
    return bool(session.query(_BEING_UNDONE, name=new.name, key=new.unique_key))


def _link(run: LockedRun, parent: Parent) -> None:
    above = parent.step.run
    run.parent_id, run.root_id = above.id, above.root_id or above.id
    run.parent_job_id = run.asking_job_id = parent.step.job_id(parent.index)
    run.question, run.asking_token = Question.RESULT.value, parent.token
    run.is_bulk = above.is_bulk or parent.step.total > _FEW_CHILDREN


def dispatch(session: Session, new: NewRun) -> Workflow:
    """Store one run in the caller's transaction and return it, or return the run that holds one of its keys."""
    while True:
        changes = Changes.without_clock(session)
        run = start(changes, new)
        changes.write()
        if run.id:
            names = list(RUNS.fields)
            return Workflow.from_db(session.connection.alias, names, [getattr(run, name) for name in names])
        if not new.idempotency_key and not new.unique_key:
            raise IntegrityError("The next workflow id is taken. Run `manage.py sqlsequencereset django_queuety`.")
        if holder := _find_holder(new):
            return holder
        # The holder ended or was pruned in between, so the key is free again.


def _find_holder(new: NewRun) -> Workflow | None:
    runs = Workflow.objects.filter(name=new.name)
    if new.idempotency_key and (holder := runs.filter(idempotency_key=new.idempotency_key).first()):
        return holder
    return runs.filter(unique_key=new.unique_key, status__in=LIVE).first() if new.unique_key else None

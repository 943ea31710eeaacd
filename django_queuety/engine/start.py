"""Storing a new run: one row for it and one for its first step."""

from typing import Any
from uuid import uuid4

from django.utils import timezone

from django_queuety import codec
from django_queuety.codec import Entries
from django_queuety.db import Session
from django_queuety.engine import rows
from django_queuety.engine.rows import RUNS, STEPS, Contents, RunRow
from django_queuety.engine.schedule import schedule
from django_queuety.engine.steps import new_visit
from django_queuety.vocabulary import WORK_CHANNEL, WORK_READY, RunStatus

_RUN = (*rows.RUN_COLUMNS[1:], "idempotency_key", "unique_key", "created_at", "error", "definition", "stored_state")
_STEP = [name for name in rows.STEP_NEW if name not in ("id", "workflow_id")]

_INSERT_RUN = (
    f"INSERT INTO {RUNS} ({', '.join(_RUN)}) VALUES ({', '.join(f':{name}' for name in _RUN)})"
    " ON CONFLICT DO NOTHING RETURNING id"
)
# The step is made as if at time 0, and the database adds its own clock.
_STEP_VALUES = ", ".join(f"NOW_US + :step_{name}" if name.endswith("_us") else f":step_{name}" for name in _STEP)
_INSERT_STEP = f"INSERT INTO {STEPS} (workflow_id, {', '.join(_STEP)}) SELECT id, {_STEP_VALUES} FROM parent"


def start(
    session: Session,
    name: str,
    definition: str,
    state: Entries,
    *,
    idempotency_key: str | None,
    unique_key: str | None,
    delay_us: int,
) -> dict[str, Any] | None:
    """Returns the new run's fields, or None if another run holds one of the keys."""
    run = RunRow(0, name, uuid4().hex, RunStatus.RUNNING.value, 0, 0, 0, "", rows.new_revision())
    run.contents = Contents(definition, state)
    step = new_visit(run, 0, session.skew_us + delay_us)
    step.not_before_us = step.started_us if delay_us else None
    schedule(step, session.skew_us)

    fields: dict[str, Any] = {column: getattr(run, column) for column in rows.RUN_COLUMNS} | {
        "idempotency_key": idempotency_key,
        "unique_key": unique_key,
        "created_at": timezone.now(),
        "finished_at": None,
        "error": "",
        "definition": definition,
        "stored_state": codec.join_state(state),
    }
    params = {f"step_{column}": value for column, value in zip(rows.STEP_NEW, rows.new_step_values(step), strict=True)}
    params |= fields | {"created_at": session.to_column(fields["created_at"])}
    fields["id"] = session.insert_pair(_INSERT_RUN, _INSERT_STEP, **params)
    if fields["id"] is None:
        return None
    session.notify(WORK_CHANNEL, WORK_READY)
    return fields

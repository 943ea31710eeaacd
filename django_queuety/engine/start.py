"""Storing a new run: one row for it and one for its first step."""

from functools import lru_cache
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

_Shape = tuple[tuple[str, str], ...]  # Each column, and the SQL of its value.

# Most of a new row is these. As literals they spare the driver more work than the insert itself takes.
_LITERALS = {(int, 0): "0", (str, ""): "''", (bool, False): "false", (bool, True): "true"}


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
    params: dict[str, Any] = {}
    run_shape = _shape("run", fields | {"created_at": session.to_column(fields["created_at"])}, params)
    step_shape = _shape("step", dict(zip(rows.STEP_NEW, rows.new_step_values(step), strict=True)), params)
    fields["id"] = session.insert_pair(*_statements(run_shape, step_shape), **params)
    if fields["id"] is None:
        return None
    session.notify(WORK_CHANNEL, WORK_READY)
    return fields


def _shape(prefix: str, row: dict[str, Any], params: dict[str, Any]) -> _Shape:
    """Adds to `params` the values that need one."""
    shape = []
    for column, value in row.items():
        if value is not None and column not in ("id", "workflow_id"):
            sql = _LITERALS.get((type(value), value))
            if sql is None:
                params[f"{prefix}_{column}"], sql = value, f":{prefix}_{column}"
            shape.append((column, sql))
    return tuple(shape)


@lru_cache(maxsize=64)
def _statements(run: _Shape, step: _Shape) -> tuple[str, str]:
    # The step is made as if at time 0, and the database adds its own clock.
    step_values = ", ".join(f"NOW_US + {sql}" if column.endswith("_us") else sql for column, sql in step)
    return (
        f"INSERT INTO {RUNS} ({', '.join(dict(run))}) VALUES ({', '.join(dict(run).values())})"
        " ON CONFLICT DO NOTHING RETURNING id",
        f"INSERT INTO {STEPS} (workflow_id, {', '.join(dict(step))}) SELECT id, {step_values} FROM parent",
    )

"""An atomic job's success, written in its handler's own transaction.

The job's row is the proof. Its worker then reports the success like any other; if it never does, whoever
ends the lease finds the row and counts it (see `record`). Nothing here waits for a lock: the handler holds
users' rows, and waiting could make a view the victim of a deadlock.
"""

import time
from contextlib import closing

from django_queuety import compat, db, job_ids
from django_queuety.db import Session
from django_queuety.db.reuse import Settings
from django_queuety.db.table import Row
from django_queuety.store.tables import JOBS, STEPS

_SEAT_PATIENCE_SECONDS = 0.5
_TURN_PATIENCE_SECONDS = 5.0  # Only other jobs that are about to commit take that lock, but each has to connect.
_TURN_LOCKS = 0x71756575  # The first key of the advisory locks, which sets them apart from a project's own.

_SEATS = f"SELECT committed, succeeded FROM {STEPS} WHERE id = :step FOR NO KEY UPDATE SKIP LOCKED"
_TURN = f"SELECT 1 WHERE pg_try_advisory_xact_lock({_TURN_LOCKS}, CAST(mod(CAST(:step AS bigint), 2147483647) AS int))"
_WINNERS = f"SELECT count(*) FROM {JOBS} WHERE id >= :first AND id < :next AND status = 'succeeded'"
_NOTE_WINNERS = (
    f"UPDATE {STEPS} SET committed = :taken WHERE id ="
    f" (SELECT id FROM {STEPS} WHERE id = :step FOR NO KEY UPDATE SKIP LOCKED)"
)
# Whoever else has the job's row is ending its lease.
_STAMP = (
    f"UPDATE {JOBS} SET status = 'succeeded', stored_output = :output, finished_us = NOW_US WHERE id ="
    f" (SELECT id FROM {JOBS} WHERE id = :job AND token = :token AND status = 'running' FOR NO KEY UPDATE SKIP LOCKED)"
    " RETURNING id"
)


def stamp(
    session: Session, step_id: int, index: int, token: int, output: str, needed: int | None, settings: Settings
) -> bool:
    """False if the success is refused, and the transaction must roll back.

    `settings` are those that the handler may have changed, such as the role, with the values that the engine needs.
    """
    session.before_stamp()
    for name, value in settings.items():
        session.defer("SELECT set_config(:name, :value, true)", name=name, value=value)
    if needed is not None:
        take_seat = _take_seat_from_outside if _has_old_snapshot(session) else _take_seat
        if not take_seat(session, step_id, needed):
            return False
    return bool(session.query(_STAMP, job=job_ids.first_of(step_id) + index, token=token, output=output))


def _has_old_snapshot(session: Session) -> bool:
    """Whether others may have committed what this transaction cannot see, as under REPEATABLE READ."""
    if session.single_writer or compat.savepoints(session.connection):  # In a test's transaction it has no rivals.
        return False
    [(isolation,)] = session.query("SELECT current_setting('transaction_isolation')")
    return isolation in ("repeatable read", "serializable")


def _take_seat(session: Session, step_id: int, needed: int) -> bool:
    """In a race, only as many may commit as it has winners."""
    found = _poll(session, _SEATS, step_id, _SEAT_PATIENCE_SECONDS)
    if not found:
        return False
    [(committed, succeeded)] = found
    taken = max(committed, succeeded)
    session.defer(f"UPDATE {STEPS} SET committed = :taken WHERE id = :step", taken=taken + 1, step=step_id)
    return bool(taken < needed)


def _take_seat_from_outside(session: Session, step_id: int, needed: int) -> bool:
    """The same for a transaction with an old snapshot, in which touching the step's row is a serialization error.

    The step's jobs take turns to commit. The one whose turn it is counts the winners on another connection.
    """
    if not _poll(session, _TURN, step_id, _TURN_PATIENCE_SECONDS):
        return False
    with closing(db.open_session()) as outside:
        [(taken,)] = outside.query(_WINNERS, first=job_ids.first_of(step_id), next=job_ids.first_of(step_id + 1))
        if taken >= needed:  # Tell the engine, so that it starts no more jobs.
            with outside.transaction():
                outside.defer(_NOTE_WINNERS, taken=taken, step=step_id)
    return bool(taken < needed)


def _poll(session: Session, sql: str, step_id: int, patience: float) -> list[Row]:
    """The rows of a query that gives none while another transaction has its lock."""
    give_up = time.monotonic() + patience
    while not (found := session.query(sql, step=step_id)) and time.monotonic() < give_up:
        time.sleep(0.002)
    return found

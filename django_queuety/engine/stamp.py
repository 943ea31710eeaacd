"""An atomic job's success, written in its handler's own transaction.

The job's row is the proof. Its worker then reports the success like any other; if it never does, whoever
ends the lease finds the row and counts it (see `record`). Nothing here waits for a lock: the handler holds
users' rows, and waiting could make a view the victim of a deadlock.
"""

import time

from django_queuety.db import Session
from django_queuety.engine.rows import JOBS, STEPS
from django_queuety.vocabulary import JOB_STRIDE

_SEAT_PATIENCE_SECONDS = 0.5

_SEATS = f"SELECT committed, succeeded FROM {STEPS} WHERE id = :step FOR NO KEY UPDATE SKIP LOCKED"
# Whoever else has the job's row is ending its lease.
_STAMP = (
    f"UPDATE {JOBS} SET status = 'succeeded', stored_output = :output, finished_us = NOW_US WHERE id ="
    f" (SELECT id FROM {JOBS} WHERE id = :job AND token = :token AND status = 'running' FOR NO KEY UPDATE SKIP LOCKED)"
    " RETURNING id"
)


def stamp(session: Session, step_id: int, index: int, token: int, output: str, needed: int | None) -> bool:
    """False if the success is refused, and the transaction must roll back."""
    session.before_stamp()
    if needed is not None and not _take_seat(session, step_id, needed):
        return False
    return bool(session.query(_STAMP, job=step_id * JOB_STRIDE + index, token=token, output=output))


def _take_seat(session: Session, step_id: int, needed: int) -> bool:
    """In a race, only as many may commit as it has winners."""
    give_up = time.monotonic() + _SEAT_PATIENCE_SECONDS
    while not (found := session.query(_SEATS, step=step_id)):
        if time.monotonic() > give_up:
            return False
        time.sleep(0.002)
    taken = max(found[0])
    session.defer(f"UPDATE {STEPS} SET committed = :taken WHERE id = :step", taken=taken + 1, step=step_id)
    return bool(taken < needed)

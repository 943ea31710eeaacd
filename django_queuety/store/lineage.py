"""What the runs above a child have made of it."""

from django_queuety.db import Session
from django_queuety.store.tables import JOBS, RUNS, STEPS

_CLOSED_LINK = (
    f"WITH RECURSIVE links (parent_id, job_id) AS (SELECT parent_id, parent_job_id FROM {RUNS} WHERE id = :run"
    f" UNION ALL SELECT w.parent_id, w.parent_job_id FROM links JOIN {RUNS} w ON w.id = links.parent_id)"
    f" SELECT 1 FROM links JOIN {RUNS} p ON p.id = links.parent_id"
    f" LEFT JOIN {JOBS} j ON j.id = links.job_id LEFT JOIN {STEPS} s ON s.id = j.step_id"
    " WHERE s.id IS NULL OR s.status IN ('succeeded', 'cancelled')"
    " OR (p.parent_id IS NULL AND p.undo_number IS NOT NULL) LIMIT 1"
)


def is_left_behind(session: Session, child_id: int) -> bool:
    """Whether no retry of its root can reach it: it was replaced, a step above it is over, or the root is undone."""
    return bool(session.query(_CLOSED_LINK, run=child_id))

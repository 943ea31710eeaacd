"""What each queue holds, and who serves it."""

from collections import defaultdict
from dataclasses import dataclass, replace

from django_queuety import db, job_ids
from django_queuety.definition.options import Options
from django_queuety.models import Step
from django_queuety.reports.workers import Fleet
from django_queuety.store.tables import JOBS, STEPS
from django_queuety.units import SECOND

_MINUTE_US = 60 * SECOND

# Every step with work is in one of these partial indexes. Asking each apart is what keeps history unread.
_ACTIVE = " UNION ".join(
    f"SELECT id FROM {STEPS} WHERE {where}"
    for where in ("ready IS TRUE", "busy IS TRUE", "wake_us > 0", "gate IS NOT NULL")
)
# Steps that have one queue, status and reason to wait are summed into one, and `Step` says what the sums mean.
_LOAD = f"""
    SELECT queue, status, waits_for, sum(total), sum(succeeded), sum(failed), sum(running), sum(later), min(since)
    FROM (
        SELECT s.queue, s.status, s.waits_for, s.total, s.succeeded, s.failed, s.running,
            CASE WHEN s.started_us > :now THEN s.total
                WHEN s.retry_us IS NULL THEN 0
                ELSE (SELECT count(*) FROM {JOBS} WHERE step_id = s.id AND due_us > :now) END AS later,
            CASE WHEN s.next_index < s.total THEN s.started_us
                ELSE (SELECT min(due_us) FROM {JOBS} WHERE step_id = s.id AND due_us IS NOT NULL) END AS since
        FROM {STEPS} s WHERE s.id IN ({_ACTIVE}) AND s.pool NOT IN ('signal', 'parked')
    ) steps GROUP BY queue, status, waits_for
"""
_FIRST_JOB = job_ids.first_of_sql("s.id")
# A step that began within the minute has the answer in its counter. Only older ones have their jobs read.
_ENDED = (
    "sum(CASE WHEN s.{status} = 0 OR s.started_us >= :since THEN s.{status} ELSE"
    f" (SELECT count(*) FROM {JOBS} j WHERE j.id >= {_FIRST_JOB} AND j.id < {_FIRST_JOB} + s.expanded"
    " AND j.status = '{status}' AND j.finished_us >= :since) END)"
)
_THROUGHPUT = (
    f"SELECT s.queue, {_ENDED.format(status='succeeded')}, {_ENDED.format(status='failed')} FROM {STEPS} s"
    " WHERE (s.finished_us IS NULL OR s.finished_us >= :since OR s.busy) AND s.succeeded + s.failed > 0"
    " AND s.pool NOT IN ('signal', 'parked') GROUP BY s.queue"
)


@dataclass(slots=True)
class QueueStats:
    backlog: int = 0  # Jobs that are due and have not started.
    delayed: int = 0  # Jobs that wait for a dispatch delay or a backoff.
    running: int = 0
    oldest_wait_seconds: float = 0.0
    succeeded_last_minute: int = 0
    failed_last_minute: int = 0
    workers: int = 0


def taking_work(fleet: Fleet, host: str | None = None) -> Fleet:
    """Without the workers that are shutting down or, given `host`, that are elsewhere."""
    return replace(fleet, workers=[one for one in fleet.workers if not one.stopping and host in (None, one.host)])


def queue_stats(fleet: Fleet, only: tuple[str, ...] = ()) -> dict[str, QueueStats]:
    """By name: the queues in `only`, or else the default one and each that has work or a worker of its own."""
    session, now = db.borrow(), fleet.now_us
    found: dict[str, QueueStats] = defaultdict(QueueStats)
    for queue, status, waits_for, *sums, since in session.query(_LOAD, now=now):
        total, succeeded, failed, running, later = map(int, sums)
        steps = Step(
            status=status, waits_for=waits_for, total=total, succeeded=succeeded, failed=failed, running=running
        )
        stats = found[queue]
        stats.running += running
        if steps.may_start:
            stats.backlog += steps.waiting - later
            stats.delayed += later
            stats.oldest_wait_seconds = max(stats.oldest_wait_seconds, round((now - (since or now)) / SECOND, 3))
    for queue, succeeded, failed in session.query(_THROUGHPUT, since=now - _MINUTE_US):
        found[queue].succeeded_last_minute, found[queue].failed_last_minute = int(succeeded), int(failed)
    names = only or {Options().queue, *found, *(queue for worker in fleet.workers for queue in worker.queues)}
    for queue in names:
        found[queue].workers = len(fleet.serving(queue))
    return {queue: found[queue] for queue in sorted(names)}

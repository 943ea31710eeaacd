"""What each queue holds, and who serves it."""

from collections import defaultdict
from dataclasses import dataclass, replace

from django_queuety import db
from django_queuety.engine.rows import JOBS, RUNS, STEPS
from django_queuety.options import Options
from django_queuety.reports.workers import Fleet
from django_queuety.units import SECOND
from django_queuety.vocabulary import JOB_STRIDE

_MINUTE_US = 60 * SECOND

# Every step with work is in one of three partial indexes. Asking each apart is what keeps history unread.
_ACTIVE = " UNION ".join(
    f"SELECT id FROM {STEPS} WHERE {where}" for where in ("ready IS TRUE", "busy IS TRUE", "wake_us > 0")
)
# `engine.rows.may_start`, for the steps that are not signals.
_MAY_START = "s.status = 'running' AND (s.kind = 'on_failure' OR (w.status = 'running' AND w.cleanup = ''))"
_LOAD = f"""
    SELECT queue, sum(running), sum(waiting), sum(later), min(since) FROM (
        SELECT s.queue, s.running,
            CASE WHEN {_MAY_START} THEN s.total - s.succeeded - s.failed - s.running ELSE 0 END AS waiting,
            CASE WHEN NOT ({_MAY_START}) THEN 0
                WHEN s.started_us > :now THEN s.total
                WHEN s.retry_us IS NULL THEN 0
                ELSE (SELECT count(*) FROM {JOBS} WHERE step_id = s.id AND due_us > :now) END AS later,
            CASE WHEN NOT ({_MAY_START}) THEN NULL
                WHEN s.next_index < s.total THEN s.started_us
                ELSE (SELECT min(due_us) FROM {JOBS} WHERE step_id = s.id AND due_us IS NOT NULL) END AS since
        FROM {STEPS} s JOIN {RUNS} w ON w.id = s.workflow_id WHERE s.id IN ({_ACTIVE}) AND s.kind <> 'signal'
    ) steps GROUP BY queue
"""
# A step that began within the minute has the answer in its counter. Only older ones have their jobs read.
_ENDED = (
    "sum(CASE WHEN s.{status} = 0 OR s.started_us >= :since THEN s.{status} ELSE"
    f" (SELECT count(*) FROM {JOBS} j WHERE j.id >= s.id * {JOB_STRIDE} AND j.id < s.id * {JOB_STRIDE} + s.expanded"
    " AND j.status = '{status}' AND j.finished_us >= :since) END)"
)
_THROUGHPUT = (
    f"SELECT s.queue, {_ENDED.format(status='succeeded')}, {_ENDED.format(status='failed')} FROM {STEPS} s"
    " WHERE (s.finished_us IS NULL OR s.finished_us >= :since OR s.busy) AND s.succeeded + s.failed > 0"
    " AND s.kind <> 'signal' AND s.id > 0 GROUP BY s.queue"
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
    for queue, running, waiting, later, since in session.query(_LOAD, now=now):
        wait = max(0, now - (since or now)) / SECOND
        found[queue] = QueueStats(int(waiting - later), int(later), int(running), round(wait, 3))
    for queue, succeeded, failed in session.query(_THROUGHPUT, since=now - _MINUTE_US):
        found[queue].succeeded_last_minute, found[queue].failed_last_minute = int(succeeded), int(failed)
    names = only or {Options().queue, *found, *(queue for worker in fleet.workers for queue in worker.queues)}
    for queue in names:
        found[queue].workers = len(fleet.serving(queue))
    return {queue: found[queue] for queue in sorted(names)}

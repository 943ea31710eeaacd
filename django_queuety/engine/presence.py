"""Workers' heartbeats, and what follows from them."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass

from django_queuety import conf
from django_queuety.db import Session
from django_queuety.engine.messages import End, Failure, LeaseKey, Outcome, Reports, StepView
from django_queuety.engine.rows import STEPS, STEPS_WITH_RUNS, WORKERS, may_start
from django_queuety.leases import Leases
from django_queuety.units import to_us
from django_queuety.vocabulary import StepStatus

_BEAT = (
    f"INSERT INTO {WORKERS} (id, host, pid, stored_queues, processes, threads, async_slots, running, stopping,"
    " started_us, heartbeat_us, expires_us) VALUES (:id, :host, :pid, :queues, :processes, :threads, :async_slots,"
    " :running, :stopping, NOW_US, NOW_US, NOW_US + :timeout) ON CONFLICT (id) DO UPDATE SET"
    " running = :running, stopping = :stopping, heartbeat_us = NOW_US, expires_us = NOW_US + :timeout"
)
_VIEWS = f"SELECT s.id, s.leases, s.kind, s.status, w.status, w.cleanup FROM {STEPS_WITH_RUNS} WHERE s.id IN :ids"
_SILENT = Failure("WorkerLost", "Its worker sent no heartbeat for WORKER_TIMEOUT.")


@dataclass(frozen=True, slots=True)
class Identity:
    id: int
    host: str
    pid: int
    queues: Sequence[str]
    processes: int
    threads: int
    async_slots: int


def beat(session: Session, worker: Identity, *, running: int, stopping: bool) -> None:
    params = asdict(worker) | {"queues": json.dumps(list(worker.queues)), "timeout": to_us(conf.get().WORKER_TIMEOUT)}
    with session.transaction():
        session.defer(_BEAT, running=running, stopping=stopping, **params)


def leave(session: Session, worker: int) -> None:
    with session.transaction():
        session.defer(f"DELETE FROM {WORKERS} WHERE id = :id", id=worker)


def dismiss_silent(session: Session) -> list[str]:
    """Forget the workers that have gone silent, and return their names.

    A frozen or cut-off one may have transactions open, whose locks would hold up those who take over its jobs.
    """
    silent = f"FROM {WORKERS} WHERE expires_us <= NOW_US"
    if not (found := session.query(f"SELECT id {silent}")):
        return []
    with session.transaction():
        for (worker,) in found:
            session.end_transactions(worker)
        sql = (
            f"DELETE FROM {WORKERS} WHERE id IN (SELECT id {silent} FOR NO KEY UPDATE SKIP LOCKED) RETURNING host, pid"
        )
        return [f"{host}:{pid}" for host, pid in session.query(sql)]


def find_strays(session: Session, worker: int, in_hand: Collection[LeaseKey], *, judge_others: bool) -> Reports:
    """Outcomes for the leases that nobody is working on.

    These are the leases of silent workers, and the caller's own from a commit whose answer it never got.
    """
    # Steps first: a worker registers before it claims, so any owner seen here that lives is in the second list.
    steps = session.query(f"SELECT id, leases FROM {STEPS} WHERE busy IS TRUE")
    live = {row[0] for row in session.query(f"SELECT id FROM {WORKERS} WHERE expires_us > NOW_US")}
    reports: Reports = {}
    for step_id, text in steps:
        leases = Leases(text)
        for token, owner in leases.owners().items():
            if (step_id, token) not in in_hand if owner == worker else judge_others and owner not in live:
                end, failure = (End.RETURNED, None) if owner == worker else (End.ABANDONED, _SILENT)
                reports[LeaseKey(step_id, token)] = [
                    Outcome(index, end, failure) for index in sorted(leases.held(token))
                ]
    return reports


def view_steps(session: Session, step_ids: Collection[int]) -> dict[int, StepView]:
    views = dict.fromkeys(step_ids, StepView(False, True, {}))  # What a deleted step looks like.
    for step_id, leases, kind, status, run_status, cleanup in session.query(_VIEWS, ids=list(step_ids)):
        startable = may_start(kind, status, run_status, cleanup)
        views[step_id] = StepView(startable, status != StepStatus.RUNNING, Leases(leases).owners())
    return views


def has_work(session: Session, queues: Sequence[str]) -> bool:
    """Whether any job of these queues, or any signal, is due or running on any worker."""
    ours = " AND (queue IN :queues OR pool = 'signal')" if queues else ""
    # A job that waits for its turn under a rate limit is due. A dispatch delay, in contrast, ends at `started_us`.
    in_line = "wake_us = not_before_us AND not_before_us > started_us"
    lines = (
        f"busy IS TRUE{ours}",
        f"ready IS TRUE{ours}",
        "wake_us <= NOW_US + :skew",
        f"wake_us IS NOT NULL AND {in_line}{ours}",
    )
    sql = "SELECT " + " OR ".join(f"EXISTS (SELECT 1 FROM {STEPS} WHERE {where})" for where in lines)
    return bool(session.query(sql, queues=list(queues), skew=session.skew_us)[0][0])

"""Workers' heartbeats, and what follows from them."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass

from django_queuety import conf
from django_queuety.db import Session
from django_queuety.engine.messages import End, Failure, LeaseKey, Reports, StepView
from django_queuety.engine.record import same_end
from django_queuety.leases import Leases
from django_queuety.models import Step
from django_queuety.store.tables import INBOX, STEPS, STEPS_WITH_RUNS, WORKERS
from django_queuety.units import to_us

_BEAT = (
    f"INSERT INTO {WORKERS} (id, host, pid, stored_queues, processes, threads, async_slots, running, stopping, trouble,"
    " stored_blockers, started_us, heartbeat_us, expires_us) VALUES (:id, :host, :pid, :queues, :processes, :threads,"
    " :async_slots, :running, :stopping, :trouble, :blockers, NOW_US, NOW_US, NOW_US + :timeout)"
    " ON CONFLICT (id) DO UPDATE SET running = :running, stopping = :stopping, trouble = :trouble,"
    " stored_blockers = :blockers, heartbeat_us = NOW_US, expires_us = NOW_US + :timeout"
)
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


@dataclass(frozen=True, slots=True)
class Condition:
    """What a heartbeat says. See `models.Worker`."""

    running: int = 0
    stopping: bool = False
    trouble: str = ""
    blockers: str = ""


def beat(session: Session, worker: Identity, condition: Condition) -> None:
    params = asdict(worker) | asdict(condition) | {"queues": json.dumps(list(worker.queues))}
    with session.transaction():
        session.defer(_BEAT, timeout=to_us(conf.get().WORKER_TIMEOUT), **params)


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
    for (worker,) in found:
        session.end_transactions(worker)
    with session.transaction():
        sql = (
            f"DELETE FROM {WORKERS} WHERE id IN (SELECT id {silent} FOR NO KEY UPDATE SKIP LOCKED) RETURNING host, pid"
        )
        return [f"{host}:{pid}" for host, pid in session.query(sql)]


def find_strays(session: Session, worker: int, in_hand: Collection[LeaseKey], *, judge_others: bool) -> Reports:
    """Outcomes for the leases that nobody is working on.

    These are the leases of silent workers, and the caller's own from a commit whose answer it never got.
    """
    # Steps first: a worker registers before it claims, so any owner seen here that lives is in the second list.
    steps = session.query(f"SELECT id, leases, stopping FROM {STEPS} WHERE busy IS TRUE")
    live = {found for (found,) in session.query(f"SELECT id FROM {WORKERS} WHERE expires_us > NOW_US")}
    reports: Reports = {}
    for step_id, *texts in steps:
        for leases in map(Leases, texts):
            if leases.unreadable:
                reports[LeaseKey(step_id, 0)] = []  # This makes a tick look at the step.
            for token, owner in leases.owners().items():
                key = LeaseKey(step_id, token)
                if owner == worker and key not in in_hand:
                    reports[key] = same_end(leases.held(token), End.RETURNED)
                elif owner != worker and judge_others and owner not in live:
                    reports[key] = same_end(leases.held(token), End.ABANDONED, _SILENT)
    return reports


def view_steps(session: Session, step_ids: Collection[int]) -> dict[int, StepView]:
    views = dict.fromkeys(step_ids, StepView(may_start=False, ended=True, owners={}))  # A deleted step looks so.
    sql = f"SELECT s.id, s.status, s.waits_for, s.leases FROM {STEPS_WITH_RUNS} WHERE s.id IN :ids"
    for step_id, status, waits_for, leases in session.query(sql, ids=list(step_ids)):
        views[step_id] = StepView.of(Step(status=status, waits_for=waits_for), Leases(leases))
    return views


def has_work(session: Session, queues: Sequence[str]) -> bool:
    """Whether any job of these queues, or any signal, is due or running on any worker."""
    ours = " AND (s.queue IN :queues OR s.pool = 'signal')" if queues else ""
    lines = (
        f"s.busy IS TRUE{ours}",
        f"s.ready IS TRUE{ours}",
        "s.wake_us <= NOW_US + :skew",
        # A job that waits for its turn at a gate is due, whether it is in the line or about to join it.
        f"s.gate IS NOT NULL{ours}",
        f"s.wake_us IS NOT NULL AND s.waits_for = 'turn'{ours}",
    )
    sql = f"SELECT EXISTS (SELECT 1 FROM {INBOX}) OR " + " OR ".join(
        f"EXISTS (SELECT 1 FROM {STEPS_WITH_RUNS} WHERE {where})" for where in lines
    )
    [(found,)] = session.query(sql, queues=list(queues), skew=session.skew_us)
    return bool(found)

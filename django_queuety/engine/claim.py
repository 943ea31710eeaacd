"""Claiming branches of the steps that a transaction holds."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Protocol

from django_queuety.db.session import Row
from django_queuety.engine.changes import Changes
from django_queuety.engine.messages import Assignment, Branch, Claim
from django_queuety.engine.rates import Rates
from django_queuety.engine.record import ISOLATE_AFTER_LOSSES
from django_queuety.engine.rows import JOBS, StepRow
from django_queuety.engine.schedule import room, schedule
from django_queuety.vocabulary import JOB_STRIDE, Pool, StepKind

_REQUEUED = (
    f"SELECT id, due_us, failures, losses, stored_item FROM {JOBS}"
    " WHERE step_id = :step AND due_us IS NOT NULL ORDER BY due_us, id LIMIT :most"
)


class Demand(Protocol):
    """What a worker can take on."""

    @property
    def queues(self) -> Sequence[str]:
        """Empty means all."""

    def shunned(self) -> Collection[str]:
        """Handlers that it could not import just now."""

    def step_limits(self) -> dict[str, int]:
        """For each pool that has room, the most steps worth locking."""

    def allot(self, offers: list[tuple[StepRow, int]]) -> list[int]:
        """How many branches to claim of each step, given the most it has. The steps come in order of right."""


def claim(changes: Changes, demand: Demand) -> list[Claim]:
    shunned, queues = demand.shunned(), demand.queues
    steps = []
    for step in changes.steps.values():
        schedule(step, changes.now)
        if (
            step.ready
            and step.plan.path not in shunned
            and (not queues or step.queue in queues or step.pool == Pool.SIGNAL)
        ):
            steps.append(step)
    steps.sort(key=lambda step: (-step.priority, step.served_us, step.id))

    rates = Rates(changes, steps)
    counts = demand.allot([(step, rates.offer(step, _available(step, changes.now))) for step in steps])
    served = {step: count for step, count in zip(steps, counts, strict=True) if count}
    requeued = _read_requeued(changes, served)
    claims = []
    for step, count in served.items():
        running = step.running
        claims += _claim_branches(changes, step, count, requeued.get(step.id))
        rates.spend(step, step.running - running)
        # Fewer were due than it was allotted, so other steps may have gone without for nothing.
        changes.again |= step.running - running < count and len(steps) > 1
        step.served_us = changes.now + 1  # Behind even the steps that were made just now.
    for step in steps:
        if step.plan.rate_key and _available(step, changes.now):
            rates.queue_up(step)
    rates.write()
    return claims


def _has_due(step: StepRow, now: int) -> bool:
    return step.retry_us is not None and step.retry_us <= now


def _available(step: StepRow, now: int) -> int:
    """At most this many could start. Not every requeued branch need be due."""
    return min(room(step), step.total - step.next_index + (step.requeued if _has_due(step, now) else 0))


def _read_requeued(changes: Changes, served: dict[StepRow, int]) -> dict[int, list[Row]]:
    # One row more than is wanted tells when the next is due.
    wanted = [(step.id, count + 1) for step, count in served.items() if _has_due(step, changes.now)]
    found: dict[int, list[Row]] = {step_id: [] for step_id, _ in wanted}
    if wanted:
        changes.write_jobs()
        for row in changes.session.query_each(_REQUEUED, ("step", "most"), wanted):
            found[row[0] // JOB_STRIDE].append(row)
    return found


def _claim_branches(changes: Changes, step: StepRow, count: int, requeued: list[Row] | None) -> list[Claim]:
    groups: dict[bool, list[Branch]] = defaultdict(list)  # By whether they must run alone.
    if requeued is not None:
        due = [row for row in requeued[:count] if row[1] <= changes.now]
        step.retry_us = requeued[len(due)][1] if len(requeued) > len(due) else None
        for job_id, _, failures, losses, item in due:
            groups[losses >= ISOLATE_AFTER_LOSSES].append(Branch(job_id % JOB_STRIDE, item, failures + 1))
        count -= len(due)
    first, stop = step.next_index, min(step.next_index + count, step.total)
    if first < stop:
        items = step.items(first, stop)
        groups[False] += [Branch(index, item, 1) for index, item in enumerate(items, first)]
        step.result_bytes += sum(map(len, items[step.expanded - first :]))

    claims, assignment, base = [], _assignment(step), step.first_job
    deadline_in = None if step.deadline_us is None else step.deadline_us - changes.now
    for isolated, branches in groups.items():
        step.claims = token = step.claims + 1
        step.running += len(branches)
        assert changes.worker is not None
        step.held.add(token, changes.worker, [branch[0] for branch in branches])
        changes.claimed_jobs += [(base + n, token) for n, _, _ in branches if n < step.expanded]
        changes.started_jobs += [(base + n, step.id, n, token, item) for n, item, _ in branches if n >= step.expanded]
        claims.append(Claim(assignment, token, branches, isolated, deadline_in))
    step.next_index, step.expanded = stop, max(stop, step.expanded)
    return claims


def _assignment(step: StepRow) -> Assignment:
    run = step.run
    state, names = ({}, "") if step.kind == StepKind.SIGNAL else (run.contents.state, run.contents.plan.names)
    key = f"{run.uid}-{step.number}"
    return Assignment(run.id, step.id, run.revision, step.name, key, step.plan, state, step.argument, names)

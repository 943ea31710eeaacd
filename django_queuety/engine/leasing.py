"""Putting branches of one step under new leases."""

from itertools import repeat

from django_queuety import job_ids
from django_queuety.engine.messages import Assignment, Branch, Lease, to_branch
from django_queuety.engine.schedule import room
from django_queuety.engine.setbacks import ISOLATE_AFTER_LOSSES
from django_queuety.engine.suspects import Suspects, company_allowed
from django_queuety.leases import NOBODY, new_token
from django_queuety.store.changes import Changes
from django_queuety.store.contents import NOT_READ
from django_queuety.store.jobs import RequeuedJob
from django_queuety.store.rows import LockedStep
from django_queuety.units import SECOND
from django_queuety.vocabulary import JobStatus

_POSTPONE_US = SECOND // 2  # For a job that is due, but may not start here yet.


def available(step: LockedStep, now: int) -> int:
    """At most this many of its branches could start. Not every requeued branch need be due."""
    return min(room(step), step.total - step.next_index + (step.requeued if _has_due(step, now) else 0))


def lease_out(changes: Changes, counts: dict[LockedStep, int], suspects: Suspects) -> dict[LockedStep, list[Lease]]:
    """Lease at most so many branches of each step."""
    # One row more than is wanted tells when the next is due.
    requeued = changes.jobs.requeued({step: count + 1 for step, count in counts.items() if _has_due(step, changes.now)})
    return {
        step: _lease_branches(changes, step, count, requeued.get(step.id), suspects) for step, count in counts.items()
    }


def _has_due(step: LockedStep, now: int) -> bool:
    return step.retry_us is not None and step.retry_us <= now


def _lease_branches(
    changes: Changes, step: LockedStep, count: int, requeued: list[RequeuedJob] | None, suspects: Suspects
) -> list[Lease]:
    """Those that wait to run again go first. Then come those that were never claimed, in order."""
    leases: list[Lease] = []
    together: list[Branch] = []
    alone: list[Branch] = []  # Each needs a process of its own.
    if requeued is not None:
        due = [job for job in requeued[:count] if job.due_us <= changes.now]
        step.retry_us = requeued[len(due)].due_us if len(requeued) > len(due) else None
        stopping = step.stopping_leases.all_held()
        for job in due:
            branch = Branch(job_ids.index_of(job.id), job.stored_item, job.failures + 1)
            isolated, company = job.losses >= ISOLATE_AFTER_LOSSES, company_allowed(job.suspicion)
            if branch.index in stopping or (company is not None and not suspects.admits(company)):
                _postpone(changes, step, job)
                continue
            count -= 1
            if company is None:
                (alone if isolated else together).append(branch)
            else:
                leases.append(lease := _lease(changes, step, [branch], isolated=isolated))
                suspects.add(lease.key, company)

    first, stop = step.next_index, min(step.next_index + count, step.total)
    if first < stop:
        items = step.items(first, stop)
        together += map(to_branch, zip(range(first, stop), items, repeat(1)))
        step.result_bytes += sum(map(len, items[step.expanded - first :]))
    for branches, isolated in ((alone, True), (together, False)):
        if branches:
            leases.append(_lease(changes, step, branches, isolated=isolated))
    step.next_index, step.expanded = stop, max(stop, step.expanded)
    return leases


def _postpone(changes: Changes, step: LockedStep, job: RequeuedJob) -> None:
    """Move it back in its step's line, so that it holds up neither the jobs nor the steps behind it."""
    due = changes.now + _POSTPONE_US
    changes.jobs.update_all([job.id], due_us=due)
    step.retry_us = min(due, step.retry_us or due)
    changes.again = True


def _lease(changes: Changes, step: LockedStep, branches: list[Branch], *, isolated: bool) -> Lease:
    worker = None if step.is_parked else changes.worker
    token, first, rowless = new_token(), step.job_id(0), step.expanded
    step.live_leases.add(token, NOBODY if worker is None else worker, [branch.index for branch in branches])
    step.claims += 1
    step.running += len(branches)

    claimed = {"status": JobStatus.RUNNING.value, "worker_id": worker, "started_us": changes.now}
    old_rows = [(first + index, token) for index, _, _ in branches if index < rowless]
    changes.jobs.update(("id", "token"), old_rows, due_us=None, finished_us=None, **claimed)
    new_rows = [(first + index, index, item) for index, item, _ in branches if index >= rowless]
    changes.jobs.insert_for_lease(new_rows, step.id, token, **claimed)

    deadline_in = None if step.deadline_us is None else step.deadline_us - changes.now
    return Lease(_assignment(step), token, branches, isolated, deadline_in)


def _assignment(step: LockedStep) -> Assignment:
    run = step.run
    contents = NOT_READ if step.plan.kind.is_internal else run.contents
    return Assignment(
        workflow_id=run.id,
        run_uid=run.uid,
        revision=run.revision,
        step_id=step.id,
        number=step.number,
        name=step.name,
        plan=step.plan,
        state=contents.state,
        argument=step.argument,
        step_names=contents.plan.names,
    )

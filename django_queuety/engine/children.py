"""A parent's side of its child runs: starting them, asking things of them, and reading their answers."""

import json
from collections import defaultdict

from django_queuety import codec, job_ids
from django_queuety.engine.messages import Branch, End, Failure, Lease, LeaseKey, Outcome, Reports
from django_queuety.engine.start import NewRun, Parent, start
from django_queuety.kinds import Role, child
from django_queuety.kinds.undo import Target
from django_queuety.store.changes import Changes
from django_queuety.store.inbox import Entry
from django_queuety.store.rows import LockedStep
from django_queuety.store.tables import RUNS
from django_queuety.vocabulary import Verb

_CURRENT_CHILDREN = f"SELECT parent_job_id, id FROM {RUNS} WHERE parent_job_id IN :jobs"


def state_bytes(step: LockedStep) -> int:
    """About the size of the state that each of its children starts with."""
    return 0 if _is_undo(step) else sum(map(len, child.inputs(step).values()))


def ask(changes: Changes, leases: dict[LockedStep, list[Lease]], fresh_from: dict[LockedStep, int]) -> Reports:
    """Have a child see to each of these branches. `fresh_from` is each step's first branch that was never leased.

    Returns successes for the undos of branches that have no child.
    """
    branches = [
        (step, lease.token, branch) for step, found in leases.items() for lease in found for branch in lease.branches
    ]
    earlier = [_job_of_child(step, one) for step, _, one in branches if _is_undo(step) or one.index < fresh_from[step]]
    children: dict[int, int] = dict(changes.session.query(_CURRENT_CHILDREN, jobs=earlier)) if earlier else {}
    reports: Reports = defaultdict(list)
    for step, token, branch in branches:
        child_id, job_id = children.get(_job_of_child(step, branch)), step.job_id(branch.index)
        if _is_undo(step) and child_id is None:
            reports[LeaseKey(step.id, token)].append(Outcome(branch.index, End.SUCCEEDED, ""))
        elif child_id is None:
            plan, state = child.child_plan(step, branch.index), child.first_state(step, branch.index, branch.item)
            start(changes, NewRun(plan.name, plan.definition, state, parent=Parent(step, branch.index, token)))
            changes.again = True
        elif _is_undo(step):
            changes.outbox.post(
                child_id, Verb.UNDO_AGAIN if branch.index < fresh_from[step] else Verb.UNDO, job_id, token
            )
        else:
            changes.outbox.post(child_id, Verb.RETRY, job_id, token, child.child_plan(step, branch.index).definition)
    return reports


def _is_undo(step: LockedStep) -> bool:
    return step.plan.kind.role is Role.ASIDE


def _job_of_child(step: LockedStep, branch: Branch) -> int:
    """The id that the branch's child has as its `parent_job_id`."""
    return Target.load(step.argument).job_id(branch.item) if _is_undo(step) else step.job_id(branch.index)


def read_answer(changes: Changes, step: LockedStep, entry: Entry) -> Outcome | None:
    """None if the step no longer waits for it."""
    assert entry.job_id is not None and entry.token is not None
    index, sent = job_ids.index_of(entry.job_id), entry.sent_us - changes.clock_offset
    if index not in step.live_leases.held(entry.token):
        return None
    if entry.verb == Verb.REPLACE:
        return Outcome(index, End.RETURNED)
    if step.obstacle:
        return Outcome(index, End.FATAL, Failure("OutcomeRefused", f"Its child's outcome is lost: {step.obstacle}"))
    if entry.verb == Verb.FAILED:
        return Outcome(index, End.FATAL, Failure(*json.loads(entry.body)), finished_us=sent)
    try:
        output = "" if _is_undo(step) else child.output_of(step, index, codec.split_state(entry.body))
    except child.MissingOutput as missing:
        return Outcome(index, End.FATAL, Failure("MissingOutput", str(missing)), finished_us=sent)
    return Outcome(index, End.SUCCEEDED, output, finished_us=sent)

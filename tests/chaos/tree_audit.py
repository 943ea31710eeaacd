"""Judging the trees, events and undos that a storm left, against the trace and the storm's own notes.

An undo cannot wait for a handler whose worker is frozen and was taken for dead. So a handler that was under way at
a thaw, or started just after one, is not held to have been overtaken.
"""

from collections import Counter, defaultdict
from math import inf

from django_queuety.models import Job
from django_queuety.units import SECOND
from tests.chaos import trees
from tests.chaos.trace import read_calls

HEADINGS = (
    "branches with two current children",
    "parents stuck",
    "events lost",
    "events taken twice or out of turn",
    "undos missed",
    "undos that were not owed, or made twice",
    "undos given the wrong output",
    "undos that overtook their handlers",
    "undos out of order",
)
START_LAG = 0.6  # A job may start this long after its worker last knew that it held it.


class TreeAudit:
    def __init__(self, storm, findings, seen):
        self.storm, self.findings, self.seen = storm, findings, seen
        self._calls, self._undos = defaultdict(list), defaultdict(list)  # Both by the key of the handler's job.
        for call in read_calls():
            (self._undos[call.undoes_key] if call.undoes_key else self._calls[call.key]).append(call)

    def judge(self, run, states):
        """`states` has the state of every run of its tree, by id."""
        self._judge_children(run, states)
        self._judge_events(run, states[run.pk])
        for step in run.all_steps:
            self.seen["approvals decided"] += step.kind == "approval" and step.settled
            if step.kind in ("then", "for_each") and not step.is_parked:
                for job in step.all_jobs:
                    self._judge_undo(run, step, job)
        self._judge_order(run)

    def _judge_children(self, run, states):
        self.seen["children"] += len(run.all_children)
        self.seen["children replaced"] += sum(child.parent_job_id is None for child in run.all_children)
        # No workflow here has two steps of children, so a child's name and index say which branch it is.
        standing = [child for child in run.all_children if child.parent_job_id or child.status != "cancelled"]
        branches = Counter((child.name, states[child.pk].get("index")) for child in standing)
        if max(branches.values(), default=1) > 1:
            self.findings["branches with two current children"].append(f"{run}: {branches}")
        if run.is_live and run.all_children:
            self.findings["parents stuck"].append(f"{run}: {[(one.pk, one.status) for one in run.all_children]}")

    def _judge_events(self, run, state):
        visits = [step for step in run.all_steps if step.kind == "event" and step.settled]
        if not visits:
            return
        jobs = Job.objects.filter(pk__in=[step.job_id(0) for step in visits]).select_related("step")
        results, sent = [job.output[trees.EVENT] for job in jobs], self.storm.sent[run.pk]
        taken = [result for result in results if result is not None]
        self.seen["events taken"] += len(taken)
        self.seen["timeouts"] += len(results) - len(taken)
        if taken != list(range(len(taken))):
            self.findings["events taken twice or out of turn"].append(f"{run}: {results}")
        if run.status == "completed" and state["heard"] != list(range(len(sent))):
            self.findings["events lost"].append(f"{run} heard {state['heard']} of {len(sent)}")
        unread = iter(sent)
        next_sent = next(unread, inf)
        for step, result in zip(visits, results, strict=True):
            if result is not None:
                next_sent = next(unread, inf)
            elif next_sent < step.deadline_us / SECOND:
                self.findings["events lost"].append(f"{run}: visit {step.visit} timed out after its event had come")

    def _judge_undo(self, run, step, job):
        key, name = key_of(run, step, job), f"{run}, {step.name}[{job.index}]"
        calls, undos = self._calls.get(key, []), self._undos.get(key, [])
        is_owed = has_lost(step, job) or is_given_up(run)
        if calls and is_owed and not any(undo.has_returned for undo in undos):
            self.findings["undos missed"].append(name)
        if not undos:
            return
        self.seen["undos of losers" if has_lost(step, job) else "undos"] += 1
        if not is_owed or len({undo.key for undo in undos}) > 1:
            self.findings["undos that were not owed, or made twice"].append(name)

        stored = Job.objects.get(pk=job.id)
        right = {"root": run.pk} if step.kind == "then" else stored.item * 2
        allowed = [None] * (job.status != "succeeded") + [right] * any(call.has_returned for call in calls)
        self.seen["undos of late results"] += job.status != "succeeded" and undos[0].given is not None
        if any(undo.given not in allowed for undo in undos):
            self.findings["undos given the wrong output"].append(f"{name}: {undos}")

        began = min(undo.started for undo in undos)
        for call in [call for call in calls if (call.stopped or call.started) > began]:
            if any(call.started - START_LAG <= thaw <= (call.stopped or inf) for thaw in self.storm.thaws):
                self.seen["handlers frozen past their undos"] += 1
            else:
                self.findings["undos that overtook their handlers"].append(f"{name}: {call} and {undos}")

    def _judge_order(self, run):
        """The first step of a root is undone only once everything else in its tree has been."""
        first = run.all_steps[0]
        if run.parent_id or not (last_undos := self._undos.get(key_of(run, first, first.all_jobs[0]))):
            return
        began = min(undo.started for undo in last_undos)
        for key in keys_below(run):
            returns = [undo.stopped for undo in self._undos.get(key, []) if undo.has_returned]
            if returns and min(returns) > began and key != last_undos[0].undoes_key:
                self.findings["undos out of order"].append(f"{run}: {key}")


def key_of(run, step, job):
    return f"{run.uid}-{step.number}-{job.index}"


def keys_below(run):
    own = [key_of(run, step, job) for step in run.all_steps for job in step.all_jobs]
    return own + [key for child in run.all_children for key in keys_below(child)]


def has_lost(step, job):
    return step.settled and step.mode != "all" and job.status != "succeeded"


def is_given_up(run):
    """Whether all that it did is to be undone."""
    if run.status == "cancelled" or (run.status, run.name) == ("failed", trees.UNDONE_ON_FAILURE):
        return True
    if run.parent_run is None:
        return False
    # A child may complete just as its parent ends the branch.
    [job] = [job for step in run.parent_run.all_steps for job in step.all_jobs if job.id == run.parent_job_id]
    return is_given_up(run.parent_run) or (run.status == "completed" and job.status != "succeeded")

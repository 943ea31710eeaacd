"""Judging what a storm left in the database.

Limits are judged on the times that handlers return, and so on the attempts whose results were kept. Each of
those held its lease from start to end, so `concurrency` gets no allowance at all. An attempt that was killed,
or frozen until another worker took its job, is left out: no limit can bind a process that nobody can reach.
A rate binds claims, and a job may start half a second after its claim. So starts may run that far ahead of the
pace, and those just after a thaw, which were claimed before the freeze, are left out.
"""

import traceback
from collections import Counter
from itertools import accumulate

from django.db.models import Count, Max, Q, Sum

from django_queuety.models import Attempt, Job, Workflow
from tests.app.models import Account, Entry, SignalRecord
from tests.chaos import flows, tree_audit, trees
from tests.chaos.tree_audit import START_LAG, TreeAudit
from tests.support.invariants import ASIDES, check_run, read_runs

HEADINGS = (
    "runs stuck",
    "runs lost",
    "runs wrong",
    "runs joined twice",
    "signals missed",
    "atomic writes not made exactly once",
    "successes whose writes are missing",
    "limits passed",
    "workers that died by themselves",
    "jobs that paid for a worker's death",
    *tree_audit.HEADINGS,
)
_SLICE = 1000


class Audit:
    def __init__(self, storm):
        self.storm = storm
        self.findings = {heading: [] for heading in HEADINGS}
        self.seen = Counter()  # How much there was to judge.
        self._writes, self._signals, self._children, self._spawned = Counter(), Counter(), Counter(), Counter()
        self._paced = []
        self._plain_writes = set()
        self._trees = TreeAudit(storm, self.findings, self.seen)

    def run(self):
        missing = set(self.storm.dispatched)
        for first in range(1, (Workflow.objects.aggregate(last=Max("pk"))["last"] or 0) + 1, _SLICE):
            ids = (first, first + _SLICE - 1)
            whole = Workflow.objects.filter(Q(pk__range=ids, root_id=None) | Q(root_id__range=ids))
            states = {run.pk: run.state for run in whole}
            for run in read_runs(*ids):
                missing.discard(run.pk)
                self._judge(run, states)
        self.findings["runs lost"] += [f"run {run_id}" for run_id in missing]
        self._judge_writes()
        self._judge_plain_writes()
        self._judge_signals()
        self._judge_rate()
        self._judge_suspicion()
        for worker in self.storm.workers:
            self.findings["workers that died by themselves"] += worker.deaths
        return self

    def _judge(self, run, states):
        state, is_flat = states[run.pk], run.name in flows.KINDS
        self.seen[f"runs {run.status}"] += 1
        self._tally(run, state)
        if not is_flat:
            self._trees.judge(run, states)
        path = [step.name for step in run.all_steps if step.kind not in ASIDES]
        has_strayed = is_flat and Counter(path) - Counter(flows.KINDS[run.name].steps)
        endings = [step for step in run.all_steps if step.name in ("workflow_completed", "workflow_cancelled")]
        if has_strayed or len(endings) > 1 or state.get("joins", 0) > 1:
            self.findings["runs joined twice"].append(f"{run}: {path}")
        elif not has_ended(run):
            steps = [(step.name, step.status, step.leases) for step in run.all_steps]
            self.findings["runs stuck"].append(f"{run} is {run.status}: {steps} {run.error}")
        else:
            try:
                check_run(run)
                if is_flat:
                    self._check(run, state, path)
                else:
                    self._check_tree(run, state)
            except (AssertionError, LookupError, TypeError) as error:
                self.findings["runs wrong"].append(
                    f"{run}: {error!r} at {traceback.extract_tb(error.__traceback__)[-1].line}"
                )

    def _check_tree(self, run, state):
        if run.parent_id is None:
            assert self.storm.dispatched[run.pk] == (run.name, state["items"])
            assert run.status != "cancelled" or run.pk in self.storm.cancelled
            if run.status == "completed":
                assert state["joins"] == 1
                trees.KINDS[run.name].check(state)

    def _check(self, run, state, path):
        kind = flows.KINDS[run.name]
        assert run.name == "child" or self.storm.dispatched[run.pk] == (run.name, state["items"])
        failures = [step.argument for step in run.all_steps if step.name == "workflow_failed"]
        cleanups = [step.status for step in run.all_steps if step.kind == "on_failure"]
        assert len(failures) <= (run.name == "broken"), failures
        assert cleanups == ["succeeded"] * len(failures)
        if run.status == "cancelled":
            assert run.pk in self.storm.cancelled
        else:
            assert len(failures) == (run.name == "broken")
            assert (tuple(path), state["joins"]) == (kind.steps, 1)
            kind.check(state)
            if run.name == "fenced":
                kept = [entry["output"] for entry in state["found"]["results"]]
                assert kept == [job.token for job in run.all_steps[0].all_jobs], "a late result was accepted"

    def _tally(self, run, state):
        """Note what else must be true, given how this run ended."""
        self._signals[run.pk, f"workflow_{run.status}"] += run.status in ("completed", "cancelled")
        self._signals[run.pk, "workflow_failed"] += run.name == "broken" and run.status == "completed"
        for step in run.all_steps:
            self._signals[run.pk, "for_each_settled"] += step.kind == "for_each" and step.settled
            if step.atomic:
                won = [job.index for job in step.all_jobs if job.status == "succeeded"]
                keys = [flows.write_key(run.pk, step.name, index) for index in won]
                self._writes.update(keys)
                self._spawned.update(keys if run.name == "spawning" else [])
            elif run.name in flows.MESSY and step.name == "fan":
                won = [job.index for job in step.all_jobs if job.status == "succeeded"]
                self._plain_writes.update(flows.write_key(run.pk, step.name, index) for index in won)
        if run.name == "child":
            self._children[state["parent"]] += 1
        if run.name in ("limited", "paced") and "found" in state:
            spans = [entry["output"] for entry in state["found"]["results"]]
            self.seen[f"{run.name} starts"] += len(spans)
            if run.name == "paced":
                self._paced += [start for start, _ in spans]
            elif (most := most_at_once(spans)) > flows.CONCURRENCY:
                self.findings["limits passed"].append(f"{run}: {most} branches ran at once")

    def _judge_writes(self):
        found = self.findings["atomic writes not made exactly once"]
        written = Counter(Entry.objects.exclude(amount=0).values_list("key", flat=True))
        self.seen["atomic writes"] = written.total()
        for what, made, owed in (("write", written, self._writes), ("dispatch", self._children, self._spawned)):
            wrong = (made - owed) + (owed - made)
            found += [f"the {what} of {key} was made {made[key]} times, not {owed[key]}" for key in wrong]
        if (balance := Account.objects.aggregate(total=Sum("balance"))["total"]) != written.total():
            found.append(f"the accounts hold {balance}, after {written.total()} writes")

    def _judge_plain_writes(self):
        self.seen["writes of messy jobs"] = len(self._plain_writes)
        written = set(Entry.objects.filter(amount=0).values_list("key", flat=True))
        self.findings["successes whose writes are missing"] += sorted(self._plain_writes - written)

    def _judge_signals(self):
        records = SignalRecord.objects.order_by().values_list("workflow_id", "signal").annotate(Count("pk"))
        heard = Counter({(run_id, name): count for run_id, name, count in records})
        self.seen["signals"] = heard.total()
        self.findings["signals missed"] += [f"{name} of run {run_id}" for run_id, name in self._signals - heard]

    def _judge_rate(self):
        thaws = self.storm.thaws
        starts = [start for start in self._paced if not any(0 <= start - thaw < START_LAG for thaw in thaws)]
        if (lead := greatest_lead(starts, 1 / flows.STARTS_A_SECOND)) > START_LAG:
            self.findings["limits passed"].append(f"starts ran {lead:.2f} s ahead of their rate")

    def _judge_suspicion(self):
        """No handler here kills its worker, so a worker's death must cost no job an attempt."""
        self.seen["most suspicion"] = Job.objects.aggregate(most=Max("suspicion"))["most"] or 0
        paid = Attempt.objects.filter(counted=True, error_message__contains="it is the likely cause")
        self.findings["jobs that paid for a worker's death"] += [str(attempt.job) for attempt in paid]


def has_ended(run):
    """A child that nobody needs any more may stay failed, and so does a run that is undone when it fails."""
    may_fail = run.parent_id or run.name == trees.UNDONE_ON_FAILURE
    is_busy = run.mail or any(step.status == "running" for step in run.all_steps)
    return not (run.is_live or is_busy or run.undo_status in ("running", "failed")) and (
        run.status != "failed" or may_fail
    )


def most_at_once(spans):
    edges = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    return max(accumulate(change for _, change in edges), default=0)


def greatest_lead(starts, interval):
    """How far any start came before its turn, had each waited `interval` for the one before."""
    turn = lead = 0
    for start in sorted(starts):
        lead, turn = max(lead, turn - start), max(turn, start) + interval
    return lead

"""What handlers and operators did to some trees, and whether the documented rules allow what the engine made of it.

It uses none of the engine's code. It is shown the runs after every transaction, and takes from them only what a user
can see: statuses, outputs and links. Time is in hours.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.engine.tree_specs import LIMIT, MAX_ATTEMPTS, Stage

LIVE = ("running", "paused")
WAITS = ("sleep", "event", "approval")


@dataclass(eq=False)
class Branch:
    """One job of a `then` or a `for_each` that has handlers."""

    run_id: int
    step_id: int
    number: int  # Its step's, in the run.
    index: int
    item: object
    stage: Stage
    attempts: list["Attempt"] = field(default_factory=list)
    undo_job: int | None = None
    undo_attempts: list["Attempt"] = field(default_factory=list)

    def __str__(self):
        return f"branch {self.index} of {self.stage.name} (step {self.number} of run {self.run_id})"

    @property
    def needs_undo(self):
        """If its run is undone, or it loses a race."""
        left_a_trace = (attempt.committed if self.stage.atomic else attempt.may_have_run for attempt in self.attempts)
        return self.stage.has_undo and any(left_a_trace)

    @property
    def is_undone(self):
        return any(attempt.how == "succeeded" and attempt.is_heard for attempt in self.undo_attempts)


@dataclass(eq=False)
class Attempt:
    serial: int  # Its output too, so that a result from the wrong attempt shows.
    how: str | None = None  # None while its handler runs.
    committed: bool = False
    is_heard: bool = False  # The engine was told how it ended, while its worker counted as alive.
    is_written_off: bool = False  # Its worker was taken for dead before that.

    @property
    def may_have_run(self):
        return self.is_written_off or self.how != "unstarted"

    @property
    def is_running(self):
        """As far as anyone can know. Nothing waits for a worker that was taken for dead."""
        return self.how is None and not self.is_written_off

    @property
    def has_output(self):
        return self.is_heard and self.how in ("succeeded", "jumped", "timed out")


@dataclass
class Sent:
    payload: int
    hour: int


class Ledger:
    def __init__(self):
        self.now = 0
        self.seen = Counter()  # How much there was to judge.
        self.flows = {}  # By name.
        self.branches = {}  # By idempotency key.
        self.retries = Counter()  # By root.
        self.paused, self.cancelled = set(), set()  # The runs that an operator did it to.
        self.unread = defaultdict(list)  # By run and event name, oldest first.
        self.answers = {}  # By step: what an operator said to an approval or a sleep.
        self.runs, self.steps, self.results = {}, {}, {}  # As they were last shown. The results are by job.
        self._job_of = {}  # By child: its branch, also once it has been replaced.
        self._doomed = set()  # The runs that are to be undone as a whole.
        self._unwanted = set()  # The children that their parents have given up.
        self._waiting_since = {}  # By step.
        self._ended_waits = set()

    def observe(self, runs, results):
        assert self.results.items() <= results.items(), "a success was lost or has changed"
        self.runs, self.results = {run.pk: run for run in runs}, results
        self.steps = {step.pk: step for run in runs for step in run.all_steps}
        self._jobs = {job.id: job for step in self.steps.values() for job in step.all_jobs}
        for run in runs:  # Parents come first.
            self._follow(run)
            for step in run.all_steps:
                if step.kind in WAITS and step.pk not in self._ended_waits:
                    self._follow_wait(run, step)

    def stage_of(self, step):
        return self.flows[self.runs[step.workflow_id].name].stage(step.name)

    def ancestors(self, run):
        return [run.parent_run, *self.ancestors(run.parent_run)] if run.parent_run else []

    def is_doomed(self, run):
        return run.pk in self._doomed

    def is_overdue(self, step):
        return self.stage_of(step).is_timed and self.now > self._waiting_since[step.pk] + LIMIT

    def _follow(self, run):
        flow = self.flows[run.name]
        if run.parent_id:
            self._follow_child(run)
        is_given_up = run.status == "failed" and flow.undo_on_failure and flow.has_undo
        if is_given_up or run.status == "cancelled" or run.pk in self._unwanted:
            self._doomed.add(run.pk)
        if run.status == "cancelled" and run.pk not in self.cancelled:
            assert run.parent_id and self._may_be_cancelled(run), f"nobody cancelled {run}"
        if run.status not in LIVE:
            self.paused.discard(run.pk)
        assert run.pk not in self.paused or run.status == "paused", f"{run} has lost its own pause"
        assert not run.is_undone or self.is_doomed(run), f"{run} is undone for no reason"

    def _follow_child(self, run):
        if run.pk not in self._job_of:
            earlier = [self.runs[pk] for pk, job_id in self._job_of.items() if job_id == run.parent_job_id]
            for other in earlier:
                assert other.parent_job_id is None, f"{other} and {run} are both the child of one branch"
                assert self.is_doomed(other), f"{other} was replaced, and could have gone on"
                assert not self._owed_below(other), f"{other} was replaced before it was undone"
            assert len(earlier) <= self.retries[run.root_id], f"{run} replaces a child without a retry"
            self._job_of[run.pk] = run.parent_job_id
            self.seen["children replaced" if earlier else "children"] += 1
        job = self._jobs[self._job_of[run.pk]]
        has_ended_without_it = job.status in ("failed", "superseded", "cancelled") and run.status != "failed"
        if self.is_doomed(run.parent_run) or self._has_lost(job) or has_ended_without_it:
            self._unwanted.add(run.pk)
        if job.status == "succeeded" and run.parent_job_id:
            assert run.status == "completed", f"{run} is {run.status}, and its branch has succeeded"

    def _may_be_cancelled(self, run):
        """A deadline may overtake the answer of a child that has failed."""
        return run.pk in self._unwanted or self.stage_of(self._step_above(run)).is_timed

    def _step_above(self, run):
        return self.steps[self._jobs[self._job_of[run.pk]].step_id]

    def _has_lost(self, job):
        step = self.steps[job.step_id]
        return step.settled and self.stage_of(step).needed is not None and job.status != "succeeded"

    def _follow_wait(self, run, step):
        if step.status == "running":
            self._waiting_since.setdefault(step.pk, self.now)
            return
        if step.status == "cancelled" or (step.status == "failed" and step.pk not in self._waiting_since):
            return
        stage, since = self.stage_of(step), self._waiting_since.pop(step.pk, self.now)
        result = self.results[step.job_id(0)].get(step.name) if step.settled else None
        unread = self.unread[run.pk, stage.event]
        is_in_time = bool(unread) and not (stage.is_timed and unread[0].hour > since + LIMIT)
        if step.pk in self.answers:
            assert step.settled and (result and result["approved"]) == self.answers[step.pk], f"{run}: wrong answer"
            self.seen["waits ended by people"] += 1
        elif is_in_time:
            assert result == unread.pop(0).payload, f"{run}: {step.name} did not take the oldest event"
            self.seen["events taken"] += 1
        else:
            assert result is None, f"{run}: {step.name} took {result}, which was not there to take"
            assert stage.is_timed and self.now > since + LIMIT, f"{run}: {step.name} ended before its time"
            assert step.settled == (stage.kind == "sleep" or stage.escape is not None), f"{run}: wrong way out"
            self.seen["waits that ran out"] += 1
        if step.settled:
            self._ended_waits.add(step.pk)

    def check_start(self, branch):
        """Before an attempt of its handler."""
        run = self.runs[branch.run_id]
        assert not any(attempt.is_running for attempt in branch.attempts), f"{branch} runs twice at once"
        assert self._job(branch).id not in self.results, f"{branch} runs again after its success"
        assert not any(attempt.committed for attempt in branch.attempts), f"{branch} runs again after its commit"
        assert branch.undo_job is None and not run.is_undone, f"{branch} runs after its undo"
        costs = {"fatal": MAX_ATTEMPTS, "failed": 1, "timed out": 1}
        spent = sum(costs.get(attempt.how, 0) for attempt in branch.attempts if attempt.is_heard)
        # A fatal attempt may follow one that failed, so each budget can have paid for one more than it holds.
        most = MAX_ATTEMPTS + (MAX_ATTEMPTS + 1) * self.retries[run.root_id or run.pk]
        assert spent < most, f"{branch} has failed for good, and runs again without a retry"
        self.seen["failed branches retried"] += spent >= MAX_ATTEMPTS

    def check_undo(self, branch, job_id, item, output):
        """Before an attempt of its undo, which is the job `job_id`."""
        run, job = self.runs[branch.run_id], self._job(branch)
        # A deadline takes every claimed job to have started.
        may_have_expired = branch.stage.is_timed and not branch.stage.atomic
        assert branch.needs_undo or may_have_expired, f"{branch} is undone, and never ran"
        assert self._is_owed(branch), f"{branch} is undone, and should stand"
        assert branch.undo_job in (None, job_id) and not branch.is_undone, f"{branch} is undone twice"
        handlers = [] if branch.stage.atomic else branch.attempts  # An atomic one can no longer commit.
        assert not any(one.is_running for one in handlers + branch.undo_attempts), f"an undo overtakes {branch}"
        results = [one.serial for one in branch.attempts if (one.committed if branch.stage.atomic else one.has_output)]
        assert (item, output) == (branch.item, results[-1] if results else None), f"{branch}: wrong item or output"
        branch.undo_job = job_id
        self.seen["undos"] += 1
        self.seen["undos of late results"] += bool(results) and job.status != "succeeded"
        if self._has_lost(job):
            self.seen["undos of losers"] += 1
        else:
            self._check_newest_first(run, branch.number)

    def _check_newest_first(self, run, number):
        later = self._owed_below(run, after=number)
        assert not later, f"step {number} of {run} is undone before {later[0]}"
        unstopped = self._running_below(run, after=number)
        assert not unstopped, f"step {number} of {run} is undone beside the handler of {unstopped[0]}"
        # A child that its parent has counted is undone in its parent's turn.
        if run.parent_job_id and self._jobs[run.parent_job_id].status == "succeeded":
            self._check_newest_first(run.parent_run, self._step_above(run).number)

    def _job(self, branch):
        return self._jobs[self.steps[branch.step_id].job_id(branch.index)]

    def _is_owed(self, branch):
        return branch.run_id in self._doomed or self._has_lost(self._job(branch))

    def _owed_below(self, run, after=-1):
        """The branches that have yet to be undone, in the run's steps after that number and in their children."""
        own = [branch for branch in self.branches.values() if branch.run_id == run.pk and branch.number > after]
        owed = [branch for branch in own if branch.needs_undo and not branch.is_undone and self._is_owed(branch)]
        children = [child for child in run.all_children if self._step_above(child).number > after]
        return owed + [branch for child in children for branch in self._owed_below(child)]

    def _running_below(self, run, after=-1):
        """The branches whose handlers a cancel has to stop, in the run's steps after that number and below them."""
        own = [branch for branch in self.branches.values() if branch.run_id == run.pk and branch.number > after]
        own = [branch for branch in own if not branch.stage.atomic and self._job(branch).status == "cancelled"]
        children = [child for child in run.all_children if self._step_above(child).number > after]
        unfinished = [child for child in children if self._jobs[self._job_of[child.pk]].status == "cancelled"]
        running = [branch for branch in own if any(attempt.is_running for attempt in branch.attempts)]
        return running + [branch for child in unfinished for branch in self._running_below(child)]

    def check_at_rest(self):
        """Once the workers have nothing left to do but run handlers."""
        for run in self.runs.values():
            # A run that was retried goes on only once its `on_failure` job has ended.
            above = {"failed" if ancestor.cleanup else ancestor.status for ancestor in self.ancestors(run)}
            if run.status in LIVE:
                assert not self.is_doomed(run) and "completed" not in above, f"{run} has outlived its parent"
                is_held = run.pk in self.paused or bool(above & {"paused", "failed"})
                assert (run.status == "paused") == is_held, f"{run} is {run.status} under {above}"
            elif run.parent_job_id and not self.is_doomed(run):
                assert self._jobs[run.parent_job_id].status != "running", f"the parent of {run} has not heard"
            if run.status == "failed" and run.parent_id and self._step_above(run).status == "cancelled":
                assert run.is_undone, f"the cancel has not reached {run}"
            step = run.all_steps[run.current_number]
            if run.status == "running" and step.kind in WAITS and not run.cleanup:
                has_event = self.unread[run.pk, self.stage_of(step).event]
                assert not has_event and not self.is_overdue(step), f"{run} still waits at {step.name}"

    def check_at_end(self):
        for run in self.runs.values():
            assert run.status not in LIVE, f"{run} is stuck"
            assert run.parent_id or run.status == "completed" or self.is_doomed(run), f"{run} is stuck in failure"
            assert run.undo_status in (None, "done"), f"the undo of {run} is stuck"
            assert not (owed := self._owed_below(run)), f"{owed[0]} was never undone"
            assert all(step.status != "running" for step in run.all_steps), f"a step of {run} is stuck"
            self.seen[f"runs {run.status}"] += 1

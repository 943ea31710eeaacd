"""What the documented rules say should happen, in memory and with none of the engine's code.

The engine chooses which branches start; the model says whether it may, and what follows. Time is in hours.
"""

from collections import Counter
from dataclasses import dataclass, field

BACKOFF = DEFERRAL = 1
FREE = {"crashed": 2, "abandoned": 7, "interrupted": 10}  # How often each costs no attempt.


@dataclass(frozen=True)
class Spec:
    """A workflow: perhaps "first", then "fan" with perhaps a reducer, then "last", which may jump back."""

    width: int
    mode: str  # A ForEachMode, or "parallel".
    quorum: int | None
    max_attempts: int
    atomic: bool
    concurrency: int | None
    rate_key: str | None  # One start an hour.
    max_failures: int | str
    fail_fast: bool
    deadline: float | None
    batch_size: int | None
    stream_results: bool
    first: bool
    reducer: bool
    on_failure: bool
    unique_key: str | None
    delay: int


@dataclass(eq=False)
class Attempt:
    serial: int  # Its output too, so that a result from the wrong attempt shows.
    branch: "Branch"
    committed: bool = False
    jumps: bool = False


@dataclass(eq=False)
class Branch:
    stage: "Stage"
    index: int
    item: object
    due: float
    status: str = "pending"
    attempt: Attempt | None = None
    failures: int = 0
    setbacks: Counter = field(default_factory=Counter)
    perhaps_due: bool = False  # It waits a moment of real time, which the model's clock does not see.


class Stage:
    """One step, reducer or on_failure job of a run."""

    def __init__(self, run, name, due=0):
        spec, self.run, self.name = run.spec, run, name
        self.status, self.winner, self.deadline, self.due = "running", None, None, due
        items = [None]
        self.fans = name == "fan"
        if self.fans and spec.mode == "parallel":
            items = [None] * 3
        elif self.fans:
            items, size = run.state["items"], spec.batch_size
            items = [items[n : n + size] for n in range(0, len(items), size)] if size else items
        self.branches = [Branch(self, index, item, due) for index, item in enumerate(items)]
        self.needed = {"first_success": 1, "quorum": spec.quorum}.get(spec.mode) if self.fans else None
        self.rate_key = spec.rate_key if self.fans else None
        self.stopping = []  # Attempts that the deadline has failed, and whose handlers may still be running.

    def having(self, *statuses):
        return [branch for branch in self.branches if branch.status in statuses]

    def running(self):
        return sorted(self.having("running"), key=lambda branch: branch.attempt.serial)

    @property
    def won(self):
        """Whether a race has all its winners, counted or not."""
        committed = [branch for branch in self.running() if branch.attempt.committed]
        return self.needed is not None and len(self.having("succeeded") + committed) >= self.needed

    @property
    def open(self):
        run = self.run
        return self.status == "running" and (self.name == "cleanup" or (run.status == "running" and not run.cleaning))

    def startable(self, now):
        limit = self.run.spec.concurrency if self.fans else None
        if not self.open or self.won or len(self.running() + self.stopping) == limit:
            return []
        busy = [attempt.branch for attempt in self.stopping]
        return [branch for branch in self.having("pending") if branch.due <= now and branch not in busy]

    def outcome(self):
        spec, total = self.run.spec, len(self.branches)
        good, bad = len(self.having("succeeded")), len(self.having("failed"))
        if self.needed:
            return "succeeded" if good == self.needed else "failed" if bad > total - self.needed else None
        allowed = {"50%": total // 2}.get(spec.max_failures, spec.max_failures) if self.fans else 0
        if good + bad == total:
            return "succeeded" if bad <= allowed else "failed"
        return "failed" if bad > allowed and spec.fail_fast else None

    def close(self, status, leftovers):
        self.status = status
        for branch in self.having("pending", "running"):
            assert not (branch.status == "running" and branch.attempt.committed), "a committed write was disowned"
            branch.status = leftovers


class Run:
    def __init__(self, spec, now):
        self.spec, self.status = spec, "running"
        self.state = {} if spec.first else {"items": items_for(spec, 0)}
        self.stages = [Stage(self, "first" if spec.first else "fan", now + spec.delay)]
        self.cleanups, self.owed, self.signals = [], False, Counter()
        self.unseen = True  # No worker has judged its first step yet.

    @property
    def stage(self):
        return self.stages[-1]

    @property
    def cleaning(self):
        return self.owed or any(stage.status == "running" for stage in self.cleanups)

    def end(self, status):
        self.status = status
        self.signals[f"workflow_{status}"] += 1


def items_for(spec, serial):
    """They differ with the attempt that planned them, so that a stale state shows."""
    return [serial * 100 + n for n in range(spec.width)]


def update_for(attempt):
    """What a handler returns, unless it is a branch of `for_each`."""
    stage = attempt.branch.stage
    update = {f"by_{stage.name}": attempt.serial}
    if stage.name == "first" or attempt.jumps:
        update["items"] = items_for(stage.run.spec, attempt.serial)
    return update


class Model:
    def __init__(self):
        self.now, self.runs, self.turns, self.writes, self.serial = 0, [], Counter(), [], 0

    def holder(self, key):
        live = (run for run in self.runs if run.status in ("running", "paused"))
        return next((run for run in live if key and run.spec.unique_key == key), None)

    def dispatch(self, spec):
        if holder := self.holder(spec.unique_key):
            return holder
        self.runs.append(Run(spec, self.now))
        self._tidy(self.runs[-1])
        return self.runs[-1]

    def start(self, branch):
        stage = branch.stage
        assert branch in stage.startable(self.now), f"branch {branch.index} of {stage.name} may not start"
        if stage.rate_key:
            assert self.turns[stage.rate_key] <= self.now, "the rate limit was passed"
            self.turns[stage.rate_key] = self.now + 1
        self.serial += 1
        branch.status, branch.attempt = "running", Attempt(self.serial, branch)
        return branch.attempt

    def overdue(self):
        """The branches that a worker with room should have claimed. Whose turn a rate gives is not laid down."""
        stages = [stage for run in self.runs for stage in (run.stage, *run.cleanups) if not stage.rate_key]
        branches = [branch for stage in stages for branch in stage.startable(self.now)]
        branches = [branch for branch in branches if branch.setbacks["abandoned"] < 2]  # Suspects may have to wait.
        return [branch for branch in branches if not (branch.perhaps_due and branch.due == self.now)]

    def commit(self, attempt):
        """Whether an atomic handler's transaction commits."""
        if self._is_current(attempt) and not attempt.branch.stage.won:
            attempt.committed = True
            self.writes.append(attempt.serial)
        return attempt.committed

    def tick(self, endings):
        for attempt, how in endings:
            branch = attempt.branch
            if attempt in branch.stage.stopping:
                branch.stage.stopping.remove(attempt)
                branch.due, branch.perhaps_due = max(branch.due, self.now), True
            # What a handler reports after the deadline is too late. A lease that is taken back is not a report.
            if how in ("abandoned", "forgotten") or not self._is_late(attempt.branch.stage):
                self._record(attempt, how)
        for run in self.runs:
            for stage in run.cleanups:
                stage.status = stage.outcome() or "running"
            if self._is_late(run.stage):
                self._expire(run.stage, [attempt for attempt, _ in endings])
            elif run.unseen and not (run.status == "running" and run.stage.due <= self.now):
                continue
            while run.stage.status == "running" and (outcome := run.stage.outcome()):
                self._settle(run, outcome)
            self._tidy(run)

    def operate(self, verb, run):
        """Whether the verb is accepted."""
        allowed = {"pause": ["running"], "resume": ["paused"], "retry": ["failed"]}
        stage = run.stage
        if run.status not in allowed.get(verb, ["running", "paused", "failed"]):
            return False
        if verb == "retry":
            if len(stage.branches) < (stage.needed or 0) or self.holder(run.spec.unique_key):
                return False
            for branch in stage.having("failed", "pending"):
                branch.status, branch.due, branch.failures, branch.perhaps_due = "pending", self.now, 0, False
                branch.setbacks = Counter(losses=2 if branch.setbacks["losses"] >= 2 else 0)
            stage.status, stage.deadline, stage.due = "running", None, self.now
        if verb == "cancel":
            for branch in stage.running():
                if branch.attempt.committed:
                    self._record(branch.attempt, "succeeded")
            stage.close("cancelled", "cancelled")
            run.end("cancelled")
        else:
            run.status = "paused" if verb == "pause" else "running"
        self._tidy(run)
        return True

    def _is_current(self, attempt):
        return attempt.branch.status == "running" and attempt.branch.attempt is attempt

    def _is_late(self, stage):
        return stage.deadline is not None and stage.deadline < self.now

    def _record(self, attempt, how):
        branch = attempt.branch
        stage = branch.stage
        if not self._is_current(attempt) or len(stage.having("succeeded")) == stage.needed:
            return
        stage.run.unseen = False
        if how == "succeeded" or attempt.committed:
            branch.status, stage.winner = "succeeded", stage.winner or branch
            return
        branch.status, branch.due, branch.perhaps_due = "pending", self.now, how == "interrupted"
        if how in FREE:
            kind = "losses" if how == "crashed" else how
            branch.setbacks[kind] += 1
            how = "failed" if branch.setbacks[kind] > FREE[how] else how
        if how == "deferred":
            branch.due += DEFERRAL
            if stage.rate_key:
                self.turns[stage.rate_key] = max(self.turns[stage.rate_key], branch.due)
        elif how in ("failed", "fatal"):
            branch.failures += 1
            branch.due, branch.perhaps_due = self.now + BACKOFF, False
            if how == "fatal" or branch.failures >= stage.run.spec.max_attempts:
                branch.status = "failed"

    def delete(self, run):
        self.runs.remove(run)
        for stage in run.stages + run.cleanups:
            stage.stopping = []
            for branch in stage.branches:
                branch.status = "deleted"

    def _expire(self, stage, ended):
        for branch in stage.running():
            if branch.attempt not in ended:
                stage.stopping.append(branch.attempt)
            self._record(branch.attempt, "fatal")
        if stage.status == "running" and stage.outcome() != "succeeded":
            for branch in stage.having("pending"):
                branch.status = "failed"

    def _settle(self, run, outcome):
        stage, spec = run.stage, run.spec
        run.unseen = False
        if outcome == "failed":
            stage.status, run.owed = "failed", spec.on_failure
            return run.end("failed")
        stage.close("succeeded", "superseded")
        if stage.fans and spec.mode != "parallel":
            run.signals["for_each_settled"] += 1
            run.state["found"] = stage
        else:
            for branch in stage.branches:
                run.state |= update_for(branch.attempt)
        if stage.name == "last" and not stage.winner.attempt.jumps:
            return run.end("completed")
        following = {"first": "fan", "fan": "reducer" if spec.reducer else "last", "reducer": "last", "last": "fan"}
        return run.stages.append(Stage(run, following[stage.name]))

    def _tidy(self, run):
        stage = run.stage
        if run.owed and not stage.running() and not stage.stopping:
            run.owed = False
            run.cleanups.append(Stage(run, "cleanup"))
        if stage.fans and stage.open and stage.deadline is None and run.spec.deadline:
            stage.deadline = max(self.now, stage.due) + run.spec.deadline

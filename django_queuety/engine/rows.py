"""Locked rows, as plain objects."""

import json
import secrets
from dataclasses import dataclass, field, fields
from datetime import datetime
from operator import attrgetter

from django_queuety import codec, completion
from django_queuety.codec import Entries
from django_queuety.db.session import Row
from django_queuety.definition import DELIVERY, Plan, StepPlan, load_plan
from django_queuety.leases import Leases
from django_queuety.vocabulary import ASIDES, JOB_STRIDE, RunStatus, StepKind, StepStatus

RUNS = "django_queuety_workflow"
STEPS = "django_queuety_step"
JOBS = "django_queuety_job"
ATTEMPTS = "django_queuety_attempt"
WORKERS = "django_queuety_worker"
RATES = "django_queuety_ratelimit"
# Not "=": see `db.postgresql` on joins.
STEPS_WITH_RUNS = f"{STEPS} s JOIN {RUNS} w ON w.id BETWEEN s.workflow_id AND s.workflow_id"


def new_revision() -> int:
    """Random, not counted: a cache must not mistake a rolled-back revision for a committed one."""
    return secrets.randbits(62)


class Contents:
    """A run's large columns at one revision. Never changed, so a worker can cache them."""

    def __init__(self, definition: str, state: Entries) -> None:
        self.definition = definition
        self.plan: Plan = load_plan(definition)
        self.state = state
        self._items: tuple[str, codec.Items] | None = None

    def items(self, key: str) -> codec.Items:
        """The stored elements of `state[key]`. The state cannot change during a step, so they are frozen."""
        if self._items is None or self._items[0] != key:
            self._items = key, codec.Items(self.state[codec.encode(key)])
        return self._items[1]


@dataclass(slots=True, eq=False)
class RunRow:
    id: int
    name: str
    uid: str
    status: str
    current_number: int
    step_count: int
    visits: int
    cleanup: str
    revision: int

    contents: Contents = field(init=False)  # Not read for a signal's delivery.
    saved: Row = field(init=False, default=())
    extra: dict[str, str | datetime | None] = field(init=False, default_factory=dict)  # Other columns to write.

    def replace_state(self, state: Entries) -> None:
        self.contents = Contents(self.contents.definition, state)
        self.revision = new_revision()
        self.extra["stored_state"] = None  # Joined once, when it is written.


@dataclass(slots=True, eq=False)
class StepRow:
    """See `models.Step` for the columns."""

    run: RunRow
    id: int
    number: int
    visit: int
    position: int
    name: str
    kind: str
    streams: bool
    batch_size: int | None
    total: int
    committed: int
    # The rest may change.
    atomic: bool
    pool: str
    queue: str
    priority: int
    served_us: int
    started_us: int
    status: str = StepStatus.RUNNING.value
    succeeded: int = 0
    failed: int = 0
    running: int = 0
    winner_index: int | None = None
    result_bytes: int = 0
    next_index: int = 0
    expanded: int = 0
    claims: int = 0
    ready: bool = False
    busy: bool = False
    wake_us: int | None = None
    not_before_us: int | None = None
    retry_us: int | None = None
    deadline_us: int | None = None
    unimportable_us: int | None = None
    finished_us: int | None = None
    leases: str = ""
    causes: str = ""
    error: str = ""
    argument: str = ""

    plan: StepPlan = field(init=False)
    held: Leases = field(init=False)
    saved: Row = field(init=False, default=())  # Empty until the row exists.
    was_ready: bool = field(init=False, default=False)
    # The successes of this transaction, as in `Changes.succeeded_jobs`.
    outputs: list[tuple[int, str, int, int]] = field(init=False, default_factory=list)

    def bind(self) -> None:
        """Find its plan, once its run's contents are there."""
        self.plan = DELIVERY if self.kind == StepKind.SIGNAL else self.run.contents.plan.step(self.position, self.kind)
        self.held, self.was_ready = Leases(self.leases), self.ready

    @property
    def first_job(self) -> int:
        return self.id * JOB_STRIDE

    @property
    def requeued(self) -> int:
        """Branches that were claimed once and now wait to run again."""
        return self.next_index - self.succeeded - self.failed - self.running

    @property
    def is_unfinished(self) -> bool:
        """Whether a deadline has anything to stop. The branches of a failed step may still be running."""
        return self.status == StepStatus.RUNNING or self.running > 0

    @property
    def may_start(self) -> bool:
        return may_start(self.kind, self.status, self.run.status, self.run.cleanup)

    def verdict(self) -> bool | None:
        if self.error and not self.total:
            return False
        options = self.plan.options
        return completion.verdict(
            needed=self.plan.needed,
            total=self.total,
            succeeded=self.succeeded,
            failed=self.failed,
            tolerated=completion.tolerated(options.max_failures, self.total),
            fail_fast=options.fail_fast,
        )

    def items(self, first: int, stop: int) -> list[str]:
        """The stored items of these branches."""
        if self.kind == StepKind.SIGNAL:
            return [codec.encode(name) for name in json.loads(self.argument)["receivers"][first:stop]]
        if self.kind != StepKind.FOR_EACH:
            return ["null"] * (stop - first)
        size = self.batch_size or 1
        items = self.run.contents.items(self.plan.items_key).between(first * size, stop * size)
        if self.batch_size is None:
            return items
        return [f"[{','.join(items[start : start + size])}]" for start in range(0, len(items), size)]

    def count_failures(self, cause: int, count: int) -> None:
        causes = json.loads(self.causes or "{}")
        causes[str(cause)] = causes.get(str(cause), 0) + count
        self.causes = json.dumps(causes)


def may_start(kind: str, step_status: str, run_status: str, cleanup: str) -> bool:
    """Whether the statuses let a step's jobs start."""
    return step_status == StepStatus.RUNNING and (kind in ASIDES or (run_status == RunStatus.RUNNING and not cleanup))


RUN_COLUMNS = tuple(column.name for column in fields(RunRow) if column.init)
RUN_CHANGING = ("id", *RUN_COLUMNS[RUN_COLUMNS.index("status") :])
STEP_COLUMNS = tuple(column.name for column in fields(StepRow) if column.init)[1:]
STEP_CHANGING = ("id", *STEP_COLUMNS[STEP_COLUMNS.index("atomic") :])
# What the engine knows from the plan is stored too, for those who read steps without their run.
STEP_NEW = (*STEP_COLUMNS, "workflow_id", "handler", "mode", "quorum", "result_key")

run_values = attrgetter(*RUN_CHANGING)
step_values = attrgetter(*STEP_CHANGING)
new_step_values = attrgetter(*STEP_COLUMNS, "run.id", "plan.path", "plan.mode", "plan.quorum", "plan.result_key")

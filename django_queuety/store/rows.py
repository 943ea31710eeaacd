"""The runs and steps that a transaction has locked, as plain objects.

Their attributes are the fields of the models, so a field that is added to `Step` or `Workflow` is read and saved with
no change here. They are not model instances, which take several times as long to make and to read.
"""

import json
import secrets
from dataclasses import field, make_dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

from django_queuety import completion, kinds, plans
from django_queuety.codec import Entries
from django_queuety.db.table import Row, Table
from django_queuety.definition.plan import StepPlan
from django_queuety.leases import Leases
from django_queuety.models import Step, Workflow
from django_queuety.store.contents import NOT_READ, Contents
from django_queuety.store.tables import RUNS, STEPS
from django_queuety.vocabulary import StepStatus

# A lock does not read these, which are large or of no use to the engine. Each is saved if it has been assigned.
RUN_UNREAD = ("idempotency_key", "unique_key", "created_at", "finished_at", "error", "definition", "stored_state")
# These never change once their row exists, so updates leave them out.
_RUN_FIXED = ("name", "uid", "parent_id", "root_id", "is_bulk")
_STEP_FIXED = (
    *("workflow_id", "number", "visit", "position", "name", "kind", "handler", "mode", "quorum", "result_key"),
    *("streams", "batch_size", "total", "state_bytes"),
    "committed",  # Only an atomic job's own transaction writes it.
)

RUN_READ = tuple(name for name in RUNS.fields if name not in RUN_UNREAD)
RUN_SAVED = tuple(name for name in RUN_READ if name not in _RUN_FIXED)
STEP_READ = tuple(STEPS.fields)
STEP_SAVED = tuple(name for name in STEP_READ if name not in _STEP_FIXED)

saved_run_values = attrgetter(*RUN_SAVED)
saved_step_values = attrgetter(*STEP_SAVED)
all_step_values = attrgetter(*STEP_READ)

# What `split_locked` expects, selected from `tables.STEPS_WITH_RUNS`.
LOCKED_COLUMNS = ", ".join(
    [f"w.{RUNS.column(name)} AS run_{name}" for name in RUN_READ] + [STEPS.columns(STEP_READ, "s")]
)


def split_locked(row: Row) -> tuple[Row, Row]:
    """The run's values and the step's."""
    return row[: len(RUN_READ)], row[len(RUN_READ) :]


def _blanks(table: Table, names: tuple[str, ...]) -> Row:
    by_type = {"BooleanField": False, "CharField": "", "TextField": ""}
    fields = (table.fields[name] for name in names)
    return tuple(None if one.null else by_type.get(one.get_internal_type(), 0) for one in fields)


_BLANK_RUN, _BLANK_STEP = _blanks(RUNS, RUN_READ), _blanks(STEPS, STEP_READ)

if TYPE_CHECKING:
    from django_queuety.engine.messages import Outcome

    _RunColumns = Workflow
    _StepColumns = Step
else:
    _RunColumns = make_dataclass(
        "_RunColumns",
        [*RUN_READ, *((name, Any, field(init=False)) for name in RUN_UNREAD)],
        namespace={"is_undone": vars(Workflow)["is_undone"]},
        eq=False,
        repr=False,
        slots=True,
    )
    _StepColumns = make_dataclass(
        "_StepColumns",
        STEP_READ,
        namespace={name: vars(Step)[name] for name in ("settled", "waiting", "is_parked", "may_start", "job_id")},
        eq=False,
        repr=False,
        slots=True,
    )


def new_revision() -> int:
    """It is random, not counted, so that a cache cannot mistake a rolled-back revision for a committed one."""
    return secrets.randbits(62)


class LockedRun(_RunColumns):
    contents = NOT_READ  # A transaction reads them only for steps that need them.
    saved: Row = ()  # Its values in the database. It is empty until the row exists.
    state_changed = False

    @classmethod
    def blank(cls) -> Self:
        return cls(*_BLANK_RUN)

    def replace_state(self, state: Entries) -> None:
        self.contents = Contents(self.contents.definition, state)
        self.revision, self.state_changed = new_revision(), True

    def replace_definition(self, definition: str) -> None:
        self.contents = Contents(definition, self.contents.state)
        self.revision, self.definition = new_revision(), definition


class LockedStep(_StepColumns):
    run: LockedRun
    plan: StepPlan
    live_leases: Leases  # `leases`, read.
    stopping_leases: Leases  # `stopping`, read.
    # Why the step must fail, whatever its branches do: it cannot be read, or the database refuses its rows.
    obstacle = ""
    saved: Row = ()  # Its values in the database. It is empty until the row exists.
    was_ready = False
    could_start = False  # `may_start`, as the transaction found it.
    outputs: dict[int, str]  # By index, the successes that this transaction has recorded.
    late: "dict[int, Outcome]"  # By index, the outcomes that this transaction was given too late to count.

    @classmethod
    def blank(cls) -> Self:
        return cls(*_BLANK_STEP)

    @property
    def needs_contents(self) -> bool:
        return not kinds.named(self.kind).is_internal

    def bind(self) -> None:
        """Read what its row refers to. Its run must have its contents by now, if it needs them."""
        contents = self.run.contents if self.needs_contents else NOT_READ
        self.plan = plans.step_plan(contents.plan, self.kind, self.position)
        self.live_leases, self.stopping_leases = Leases(self.leases), Leases(self.stopping)
        self.was_ready, self.could_start, self.outputs, self.late = self.ready, self.may_start, {}, {}
        self.obstacle = self.plan.unreadable or contents.unreadable
        if self.live_leases.unreadable:
            self.obstacle = "its stored leases cannot be read."

    @property
    def requeued(self) -> int:
        """Branches that were claimed once and now wait to run again."""
        return self.next_index - self.succeeded - self.failed - self.running

    @property
    def is_unfinished(self) -> bool:
        """Whether a deadline has anything to stop. The branches of a failed step may still be running."""
        return self.status == StepStatus.RUNNING or (self.running > 0 and not self.is_parked)

    @property
    def has_handlers_running(self) -> bool:
        return (self.running > 0 and not self.is_parked) or bool(self.stopping_leases)

    def verdict(self) -> bool | None:
        """True once it has succeeded, False once it has failed, and None while it is open."""
        if self.obstacle or (self.error and not self.total):  # A step that could not open has an error and no job.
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
        return self.plan.kind.items(self, first, stop)

    def count_failures(self, cause: int, count: int) -> None:
        causes = json.loads(self.causes or "{}")
        causes[str(cause)] = causes.get(str(cause), 0) + count
        self.causes = json.dumps(causes)

"""Random definitions of trees, as plain data for the ledger and as workflows for the engine. Time is in hours."""

from dataclasses import dataclass

from django_queuety import workflow
from tests.engine import driver as handlers

HOUR = 3600  # So long that the seconds which pass between moves never matter.
LIMIT = 1.5  # Of every sleep, timeout and deadline. The clock jumps by whole hours, so nothing is ever just due.
EVENTS = ("paid", "shipped")
MAX_ATTEMPTS = 2
ITEMS = {f"items{width}": [10 * width + index for index in range(width)] for width in range(5)}


def undo_single(state, output):
    """An undo to name in definitions. Nothing calls it."""


def undo_branch(state, item, index, output):
    """The same, for `for_each`."""


@dataclass(frozen=True)
class Stage:
    name: str
    kind: str
    children: tuple["Flow", ...] = ()
    width: int = 1
    needed: int | None = None  # The winners of a race.
    max_failures: int = 0
    fail_fast: bool = True
    concurrency: int | None = None
    is_timed: bool = False  # It has a deadline or a timeout.
    has_undo: bool = False
    atomic: bool = False
    event: str | None = None
    escape: str | None = None  # The step that a timeout or a rejection jumps to.


@dataclass(frozen=True)
class Flow:
    name: str
    stages: tuple[Stage, ...]
    undo_on_failure: bool
    on_failure: bool

    def family(self):
        """This flow and all below it."""
        return [self, *(flow for stage in self.stages for child in stage.children for flow in child.family())]

    def stage(self, name):
        return next(stage for stage in self.stages if stage.name == name)

    @property
    def has_undo(self):
        return any(stage.has_undo for flow in self.family() for stage in flow.stages)


def draw_flow(chance, name, depth, may_undo=True):
    """`depth` is the most levels of children below it."""
    may_undo = may_undo and chance.random() < 0.8  # Orders take another way down a tree that has no undo at all.
    count = chance.choice([1, 2, 2, 3])
    parent_at = chance.randrange(count) if depth else None
    stages = []
    for position in range(count):
        escape = f"step{position + 1}" if position + 1 < count and chance.random() < 0.5 else None
        below = depth if position == parent_at else 0
        stages.append(_draw_stage(chance, name, f"step{position}", below, escape, may_undo))
    return Flow(name, tuple(stages), undo_on_failure=chance.random() < 0.15, on_failure=chance.random() < 0.2)


def _draw_stage(chance, flow_name, name, depth, escape, may_undo):
    others = ["parallel"] if depth else ["then", "event", "event", "approval", "sleep"]
    kind = chance.choice(["for_each"] * 3 + ["then", *others])
    is_timed = chance.random() < 0.4
    if kind in ("event", "approval", "sleep"):
        event = chance.choice(EVENTS[:1] * 2 + EVENTS) if kind == "event" else None
        return Stage(name, kind, is_timed=is_timed or kind == "sleep", event=event, escape=escape)
    if depth:
        names = [f"{flow_name}.{number}" for number in range(2 if kind == "parallel" else 1)]
        children = [draw_flow(chance, one, chance.randrange(depth // 2, depth), may_undo) for one in names]
        work = {"children": tuple(children)}
    else:
        work = {"has_undo": may_undo and chance.random() < 0.8, "atomic": chance.random() < 0.15}
    if kind != "for_each":
        return Stage(name, kind, fail_fast=kind == "then" or chance.random() < 0.7, **work)
    width = chance.choice([2, 2, 3] if depth else [0, 2, 2, 3, 4])
    needed = chance.choice([None, None, 1, width - 1]) if width else None
    if needed is None:
        work |= {"max_failures": chance.choice([0, 0, 1]), "fail_fast": chance.random() < 0.7}
    concurrency = chance.choice([None, None, None, 1, 2])
    return Stage(name, kind, width=width, needed=needed, concurrency=concurrency, is_timed=is_timed, **work)


def define(flow):
    built = workflow(flow.name, undo_on_failure=flow.undo_on_failure, max_attempts=MAX_ATTEMPTS, backoff=[0.1])
    for stage in flow.stages:
        built = _add(built, stage)
    return built.on_failure(handlers.cleanup) if flow.on_failure else built


def _add(built, stage):
    limit = LIMIT * HOUR if stage.is_timed else None
    timing = {"timeout": limit, "on_timeout": stage.escape if limit else None}
    if stage.kind == "sleep":
        return built.sleep(limit, name=stage.name)
    if stage.kind == "event":
        return built.wait_for_event(stage.event, name=stage.name, result_key=stage.name, **timing)
    if stage.kind == "approval":
        return built.wait_for_approval(stage.name, on_reject=stage.escape, **timing)

    fans_out = stage.kind == "for_each"
    if stage.children:
        targets, options = list(map(define, stage.children)), {"input_keys": list(ITEMS)}
    else:
        targets, options = [handlers.branch if fans_out else handlers.single], {"atomic": stage.atomic}
        options["undo"] = (undo_branch if fans_out else undo_single) if stage.has_undo else None
    if stage.kind == "parallel":
        return built.parallel(targets, stage.name, fail_fast=stage.fail_fast, **options)
    if stage.kind == "then":
        return built.then(*targets, stage.name, **options)
    if stage.needed is None:
        options |= {"max_failures": stage.max_failures, "fail_fast": stage.fail_fast}
    else:
        options |= {"mode": "first_success"} if stage.needed == 1 else {"mode": "quorum", "quorum": stage.needed}
    options |= {"name": stage.name, "concurrency": stage.concurrency, "deadline": limit}
    return built.for_each(f"items{stage.width}", *targets, **options)

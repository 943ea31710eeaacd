"""Making the row for a run's next piece of work."""

import json

from django_queuety import codec, conf
from django_queuety.definition import DELIVERY, StepPlan
from django_queuety.engine.changes import Changes
from django_queuety.engine.rows import RunRow, StepRow
from django_queuety.signals import DurableSignal
from django_queuety.vocabulary import Cleanup, StepKind


def new_visit(run: RunRow, position: int, now: int) -> StepRow:
    """Move the run to the step at `position` of its definition."""
    plan = run.contents.plan.steps[position]
    run.visits += 1
    run.current_number = run.step_count
    total, error = _count_branches(run, plan) if plan.kind == StepKind.FOR_EACH else (len(plan.handlers), "")
    step = _new_step(run, plan, plan.name, position, total, now)
    step.error = error
    return step


def add_reducer(changes: Changes, fan_out: StepRow, plan: StepPlan) -> None:
    run = fan_out.run
    run.current_number = run.step_count
    changes.add(_new_step(run, plan, plan.name, fan_out.position, 1, changes.now))


def add_cleanup(changes: Changes, failed: StepRow) -> None:
    """Start the `on_failure` job that the run is owed, if no branch of its step is still running."""
    run = failed.run
    if run.cleanup == Cleanup.OWED and failed.number == run.current_number and not failed.running:
        plan = run.contents.plan.step(failed.position, StepKind.ON_FAILURE)
        step = _new_step(run, plan, plan.name, failed.position, 1, changes.now)
        step.argument = failed.argument
        run.cleanup = Cleanup.RUNNING.value
        changes.add(step)


def add_signal(changes: Changes, about: StepRow, signal: DurableSignal, **details: object) -> None:
    """Store a delivery, with one branch for each receiver so that none waits for another."""
    receivers = list(dict.fromkeys(name for name, _ in signal.named_receivers()))
    if not receivers:
        if changes.worker is not None:
            return
        receivers = [""]  # Only a worker knows that it has none.
    step = _new_step(about.run, DELIVERY, signal.name, about.position, len(receivers), changes.now)
    step.argument = json.dumps({"receivers": receivers, **details})
    changes.add(step)


def _new_step(run: RunRow, plan: StepPlan, name: str, position: int, total: int, now: int) -> StepRow:
    options = plan.options
    step = StepRow(
        run=run,
        id=0,
        number=run.step_count,
        visit=run.visits,
        position=position,
        name=name,
        kind=plan.kind,
        streams=options.stream_results,
        batch_size=options.batch_size,
        total=total,
        committed=0,
        atomic=plan.atomic,
        pool=plan.pool,
        queue=options.queue,
        priority=options.priority,
        served_us=now,
        started_us=now,
    )
    run.step_count += 1
    step.bind()
    return step


def _count_branches(run: RunRow, plan: StepPlan) -> tuple[int, str]:
    """The number of branches, or why there can be none."""
    state, where = run.contents.state, f"state[{plan.items_key!r}]"
    value = state.get(codec.encode(plan.items_key))
    if value is None:
        keys = ", ".join(repr(codec.decode(key))[:60] for key in list(state)[:20])
        return 0, f"{where} is missing. The state has {keys or 'no keys'}."
    count = codec.count_items(value)
    if count is None:
        return 0, f"{where} must be a list, but is {codec.describe(value)}."
    total, limit = -(-count // (plan.options.batch_size or 1)), conf.get().MAX_ITEMS
    if total > limit:
        return 0, f"{where} has {count:,} items, which make more branches than MAX_ITEMS ({limit:,})."
    return total, ""

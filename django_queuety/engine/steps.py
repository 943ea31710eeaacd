"""Making the row for a run's next piece of work."""

from django_queuety import plans
from django_queuety.definition.plan import StepPlan
from django_queuety.kinds import child
from django_queuety.kinds.base import CannotOpen
from django_queuety.kinds.on_failure import ON_FAILURE
from django_queuety.kinds.signal import DELIVERY, SIGNAL
from django_queuety.kinds.undo import Target
from django_queuety.models import Workflow
from django_queuety.signals import DurableSignal
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedRun, LockedStep
from django_queuety.text import summary_of
from django_queuety.vocabulary import BULK_LINES, Cleanup, StepStatus, UndoMark


def new_visit(run: LockedRun, position: int, now: int) -> LockedStep:
    """Move the run to the step at `position` of its definition."""
    run.visits += 1
    return _new_current_step(run, run.contents.plan.steps[position], position, now)


def new_sequel(visit: LockedStep, plan: StepPlan, now: int) -> LockedStep:
    """Move the run to a step that belongs to the same visit."""
    return _new_current_step(visit.run, plan, visit.position, now)


def _new_current_step(run: LockedRun, plan: StepPlan, position: int, now: int) -> LockedStep:
    run.current_number = run.step_count
    step = _new_step(run, plan, position, now)
    step.undo_mark = UndoMark.OWED.value if plan.undo else None
    try:
        child.check_inputs(plan, run.contents.state)
        step.total = plan.kind.count_branches(plan, run.contents.state)
    except CannotOpen as reason:
        step.error = str(reason)
    except Exception as error:  # Left to `faults`, this would be blamed on the step before.
        step.error = f"its kind could not open it ({summary_of(error)})."
    return step


def add_cleanup(changes: Changes, failed: LockedStep) -> None:
    """Start the `on_failure` job that the run is owed, if no handler of its step is still running."""
    if not failed.has_handlers_running:
        add_cleanup_now(changes, failed)


def add_cleanup_now(changes: Changes, failed: LockedStep) -> None:
    run = failed.run
    if run.cleanup == Cleanup.OWED and failed.number == run.current_number:
        plan = plans.step_plan(run.contents.plan, ON_FAILURE.name, failed.position)
        step = _new_step(run, plan, failed.position, changes.now)
        step.total, step.argument = 1, failed.argument
        run.cleanup = Cleanup.RUNNING.value
        changes.add_step(step)


def add_undo(changes: Changes, visit: LockedStep, indexes: list[int]) -> None:
    """Start undoing these branches of a visit."""
    assert visit.plan.undo is not None
    step = _new_step(visit.run, visit.plan.undo, visit.position, changes.now)
    step.visit, step.total, step.argument = visit.visit, len(indexes), Target.of(visit, indexes).dump()
    step.undo_mark = UndoMark.ACTIVE.value
    changes.add_step(step)


def add_signal(changes: Changes, about: LockedStep, signal: DurableSignal, **details: object) -> None:
    """Store a delivery, unless a worker knows that the signal has no receiver."""
    receivers = list(dict.fromkeys(name for name, _ in signal.named_receivers(Workflow)))
    if not receivers:
        if changes.worker is not None:
            return
        receivers = [""]
    step = _new_step(about.run, DELIVERY, about.position, changes.now)
    step.name, step.total, step.argument = signal.name, len(receivers), SIGNAL.argument_for(receivers, details)
    changes.add_step(step)


def _new_step(run: LockedRun, plan: StepPlan, position: int, now: int) -> LockedStep:
    step = LockedStep.blank()
    step.run, step.workflow_id = run, run.id
    step.number, step.visit, step.position = run.step_count, run.visits, position
    step.status, step.started_us, step.served_us = StepStatus.RUNNING.value, now, now
    # What the plan says is stored too, for those who read steps without their runs.
    step.name, step.kind, step.handler = plan.name, plan.kind.name, plan.kind.handled_by(plan)
    step.mode, step.quorum, step.result_key = plan.mode, plan.quorum, plan.result_key
    step.streams, step.batch_size = plan.options.stream_results, plan.options.batch_size
    step.state_bytes = None if plan.kind.is_internal else run.contents.size
    place(step, plan)
    step.bind()
    run.step_count += 1
    return step


def place(step: LockedStep, plan: StepPlan) -> None:
    """Copy what a retry may change."""
    step.pool = BULK_LINES.get(plan.pool, plan.pool) if step.run.is_bulk else plan.pool
    step.queue, step.priority = plan.options.queue, plan.options.priority
    step.atomic = step.atomic or plan.atomic

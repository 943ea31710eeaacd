"""Judging steps, and moving their runs on."""

from django_queuety import codec, conf
from django_queuety.codec.aggregates import BranchResult
from django_queuety.engine import undo
from django_queuety.engine.endings import cancel_run, complete_run, fail_run
from django_queuety.engine.loops import forget_old_outputs
from django_queuety.engine.parking import park
from django_queuety.engine.record import record
from django_queuety.engine.schedule import fill_narrow
from django_queuety.engine.setbacks import Setback
from django_queuety.engine.steps import add_cleanup, add_cleanup_now, add_signal, new_sequel, new_visit
from django_queuety.engine.stop import abandon, expire, is_expiring, is_overdue, keep_late_outcomes
from django_queuety.engine.waits import end_waits
from django_queuety.exceptions import SerializationError
from django_queuety.kinds import Role
from django_queuety.kinds.base import Outcomes
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedStep
from django_queuety.vocabulary import JobStatus, RunStatus, StepStatus, Verb


def advance(changes: Changes) -> list[Setback]:
    """Do all that needs no handler: park branches, end waits, apply deadlines, judge steps and open the next ones.

    Returns the setbacks of the jobs that this has failed.
    """
    setbacks = []
    changes.number_steps()
    steps = list(changes.steps.values())
    while steps:
        undo.release_followers(changes, steps)
        if parked := [step for step in steps if step.is_parked and not step.obstacle]:
            setbacks += record(changes, park(changes, parked))
            setbacks += record(changes, end_waits(changes, parked))
        verdicts = {}
        for step in steps:
            if step.live_leases.unreadable:
                _drop_leases(changes, step)
            if is_overdue(step, changes.now):
                setbacks += expire(changes, step)
            if step.status == StepStatus.RUNNING and not is_expiring(step, changes.now):
                verdicts[step] = step.verdict()
        if verdicts := {step: verdict for step, verdict in verdicts.items() if verdict is not None}:
            _judge(changes, verdicts)
        keep_late_outcomes(changes, steps)
        for step in steps:
            add_cleanup(changes, step)
        undo.go_on(changes)
        # A new step may need no handler either, so it gets its turn.
        steps = changes.number_steps()
        forget_old_outputs(changes, steps)
    return setbacks


def _drop_leases(changes: Changes, step: LockedStep) -> None:
    """No result could ever be accepted under them, so their jobs wait for a retry of the run."""
    changes.jobs.requeue_running(step, changes.now)
    step.running, step.retry_us = 0, changes.now


def _judge(changes: Changes, verdicts: dict[LockedStep, bool]) -> None:
    outcomes = _read_outcomes(changes, verdicts)
    for step, has_succeeded in verdicts.items():
        step.status = (StepStatus.SUCCEEDED if has_succeeded else StepStatus.FAILED).value
        step.finished_us = changes.now
        if not has_succeeded:
            step.error = _explain(step, outcomes[step])
        if step.succeeded == step.plan.needed:  # The race is won, even if an obstacle now fails the step.
            abandon(changes, step, JobStatus.SUPERSEDED)
        was_cleaning = bool(step.run.cleanup)
        step.plan.kind.on_end(step)
        if step.plan.kind.role is Role.ASIDE:
            if was_cleaning and not step.run.cleanup and step.run.status == RunStatus.RUNNING:
                # It was retried meanwhile. Its step has waited for this, and may not be in this transaction.
                changes.outbox.post(step.run.id, Verb.LOOK)
        elif has_succeeded:
            _settle(changes, step, outcomes[step])
        else:
            fail_run(changes, step, step.error)


def _read_outcomes(changes: Changes, verdicts: dict[LockedStep, bool]) -> dict[LockedStep, Outcomes]:
    """All the outcomes of a step that needs them to settle, and the first failure of one that has failed."""
    settling = [step for step, succeeded in verdicts.items() if succeeded and step.plan.kind.needs_outcomes(step)]
    failing = [step for step, succeeded in verdicts.items() if not succeeded and not step.obstacle]
    results = changes.jobs.results([step for step in settling if len(step.outputs) < step.succeeded])
    for step in settling:
        if step.id not in results:  # This transaction has recorded them all.
            results[step.id] = [_recorded_result(step, index) for index in sorted(step.outputs)]
    wanted = {step: step.failed for step in settling} | dict.fromkeys(failing, 1)
    failures = changes.jobs.failures({step: most for step, most in wanted.items() if step.failed})
    return {step: Outcomes(results.get(step.id, ()), failures.get(step.id, ())) for step in verdicts}


def _recorded_result(step: LockedStep, index: int) -> BranchResult:
    [item] = step.items(index, index + 1)
    return BranchResult(step.job_id(index), item, step.outputs[index])


def _explain(step: LockedStep, outcomes: Outcomes) -> str:
    kind, first = step.plan.kind, next(iter(outcomes.failures), None)
    could_not_open = "" if step.total else step.error
    return f"{kind.subject(step)} failed: {step.obstacle or could_not_open or kind.explain(step, first)}"


def _settle(changes: Changes, step: LockedStep, outcomes: Outcomes) -> None:
    run = step.run
    fill_narrow(changes, step)  # Now, because the state that holds its items is about to change.
    undo.after_settling(changes, step)
    add_cleanup_now(changes, step)  # It may have failed and been retried, and only it knows that error.
    settlement = step.plan.kind.settle(step, outcomes)
    if settlement.signal:
        add_signal(changes, step, settlement.signal, step=step.id)
    if settlement.update:
        state = run.contents.state | settlement.update
        try:
            codec.check_size(state)
        except SerializationError as error:
            fail_run(changes, step, f"Step {step.name!r} failed: {error}")
            return
        run.replace_state(state)

    if settlement.cancels:
        cancel_run(changes, step)
    elif step.plan.reducer:
        changes.add_step(new_sequel(step, step.plan.reducer, changes.now))
    elif settlement.next_step is None:
        _go_to(changes, step, step.position + 1)
    elif (position := run.contents.plan.positions.get(settlement.next_step)) is None:
        fail_run(changes, step, f"Step {step.name!r} failed: there is no step {settlement.next_step!r} to go to.")
    else:
        _go_to(changes, step, position)


def _go_to(changes: Changes, step: LockedStep, position: int) -> None:
    run, limit = step.run, conf.get().MAX_TRANSITIONS
    if position == len(run.contents.plan.steps):
        complete_run(changes, step)
    elif run.visits >= limit:
        error = f"The run has visited MAX_TRANSITIONS ({limit:,}) steps, and stopped after {step.name!r}."
        fail_run(changes, step, error)
    else:
        changes.add_step(new_visit(run, position, changes.now))

"""Judging steps, and moving their runs on."""

from django.utils import timezone

from django_queuety import codec, conf, signals
from django_queuety.codec.aggregates import BranchResult
from django_queuety.engine.loops import forget_old_outputs
from django_queuety.engine.schedule import fill_narrow
from django_queuety.engine.setbacks import Setback
from django_queuety.engine.steps import add_cleanup, add_signal, new_sequel, new_visit
from django_queuety.engine.stop import abandon, expire, is_expiring, is_overdue
from django_queuety.exceptions import SerializationError
from django_queuety.kinds import Role
from django_queuety.kinds.base import Outcomes
from django_queuety.kinds.on_failure import ON_FAILURE
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedRun, LockedStep
from django_queuety.store.tables import STEPS
from django_queuety.vocabulary import WORK_READY, WORK_STOPPED, Cleanup, JobStatus, RunStatus, StepStatus


def advance(changes: Changes) -> list[Setback]:
    """Settle or fail each step whose condition is met. Returns the setbacks of the jobs that deadlines have failed."""
    setbacks = []
    steps = list(changes.steps.values())
    while steps:
        verdicts = {}
        for step in steps:
            if step.live_leases.unreadable:
                _drop_leases(changes, step)
            if is_overdue(step, changes.now):
                setbacks += expire(changes, step)
            if step.status == StepStatus.RUNNING and not is_expiring(step, changes.now):
                verdicts[step] = step.verdict()
        _judge(changes, {step: verdict for step, verdict in verdicts.items() if verdict is not None})
        for step in steps:
            add_cleanup(changes, step)
        # A new step that has no branches is judged in its turn.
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
            if was_cleaning and not step.run.cleanup:
                _release_retry(changes, step.run)
        elif has_succeeded:
            _settle(changes, step, outcomes[step])
        else:
            _fail_run(changes, step, step.error)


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
    settlement = step.plan.kind.settle(step, outcomes)
    if settlement.signal:
        add_signal(changes, step, settlement.signal, step=step.id)
    if settlement.update:
        state = run.contents.state | settlement.update
        try:
            codec.check_size(state)
        except SerializationError as error:
            _fail_run(changes, step, f"Step {step.name!r} failed: {error}")
            return
        run.replace_state(state)

    if step.plan.reducer:
        changes.add_step(new_sequel(step, step.plan.reducer, changes.now))
    elif settlement.next_step is None:
        _go_to(changes, step, step.position + 1)
    else:
        _go_to(changes, step, run.contents.plan.positions[settlement.next_step])


def _go_to(changes: Changes, step: LockedStep, position: int) -> None:
    run, limit = step.run, conf.get().MAX_TRANSITIONS
    if position == len(run.contents.plan.steps):
        end_run(changes, run, RunStatus.COMPLETED)
        add_signal(changes, step, signals.workflow_completed)
    elif run.visits >= limit:
        error = f"The run has visited MAX_TRANSITIONS ({limit:,}) steps, and stopped after {step.name!r}."
        _fail_run(changes, step, error)
    else:
        changes.add_step(new_visit(run, position, changes.now))


def _fail_run(changes: Changes, step: LockedStep, error: str) -> None:
    run = step.run
    end_run(changes, run, RunStatus.FAILED)
    run.error = error
    add_signal(changes, step, signals.workflow_failed, error=error)
    if step.running:
        changes.hints.add(WORK_STOPPED)
    if run.contents.plan.on_failure and not run.cleanup:
        run.cleanup = Cleanup.OWED.value
        step.argument = ON_FAILURE.argument_for(step, error)


def end_run(changes: Changes, run: LockedRun, status: RunStatus) -> None:
    run.status, run.finished_at = status.value, timezone.now()
    changes.ended_runs.append(run)


def _release_retry(changes: Changes, run: LockedRun) -> None:
    """If the run was retried while its `on_failure` job was owed, its step has waited for that job."""
    if run.status == RunStatus.RUNNING:
        # This transaction may not hold that step, so it only has the next one schedule it.
        sql = f"UPDATE {STEPS} SET wake_us = :now WHERE workflow_id = :run AND number = :number"
        changes.session.defer(sql, now=changes.now, run=run.id, number=run.current_number)
        changes.hints.add(WORK_READY)
        changes.again = True

"""Judging steps, and moving their runs on."""

import json
from collections import defaultdict
from contextlib import suppress

from django.utils import timezone

from django_queuety import aggregates, codec, completion, conf, signals
from django_queuety.codec import Entries
from django_queuety.db.session import Row
from django_queuety.definition import NEXT_STEP
from django_queuety.engine.changes import Changes
from django_queuety.engine.rows import STEPS, StepRow
from django_queuety.engine.schedule import fill_narrow
from django_queuety.engine.steps import add_cleanup, add_reducer, add_signal, new_visit
from django_queuety.engine.stop import abandon, expire
from django_queuety.exceptions import SerializationError
from django_queuety.vocabulary import (
    ASIDES,
    JOB_STRIDE,
    WORK_READY,
    WORK_STOPPED,
    Cleanup,
    JobStatus,
    RunStatus,
    StepKind,
    StepStatus,
)

# Up to this size an aggregate is copied into the state, which saves every later reader the queries.
_INLINE_BRANCHES = 100
_INLINE_BYTES = 64 * 1024
_NEXT_STEP = json.dumps(NEXT_STEP)


def advance(changes: Changes) -> None:
    """Settle or fail each step whose condition is met. A new step with no branches is judged in its turn."""
    steps = list(changes.steps.values())
    while steps:
        verdicts = {
            step: verdict
            for step in steps
            if expire(changes, step) and step.status == StepStatus.RUNNING and (verdict := step.verdict()) is not None
        }
        results, failures = _read_outcomes(changes, verdicts)
        known = len(changes.steps)
        for step, verdict in verdicts.items():
            step.status = (StepStatus.SUCCEEDED if verdict else StepStatus.FAILED).value
            step.finished_us = changes.now
            if not verdict:
                step.error = _explain(step, failures[step.id])
            if step.kind in ASIDES:
                _end_aside(changes, step)
            elif verdict:
                _settle(changes, step, results[step.id], failures[step.id])
            else:
                _fail_run(changes, step, step.error)
        for step in steps:
            add_cleanup(changes, step)
        steps = list(changes.steps.values())[known:]


def _is_inline(step: StepRow) -> bool:
    return not step.streams and step.succeeded + step.failed <= _INLINE_BRANCHES and step.result_bytes <= _INLINE_BYTES


def _read_outcomes(
    changes: Changes, verdicts: dict[StepRow, bool]
) -> tuple[dict[int, list[Row]], dict[int, list[Row]]]:
    """By step: the results and failures that go into the state, or the failure that an error message quotes."""
    results: dict[int, list[Row]] = defaultdict(list)
    failures: dict[int, list[Row]] = defaultdict(list)
    result_spans, failure_spans = [], []
    for step, verdict in verdicts.items():
        span = step.first_job, step.first_job + step.expanded
        copied = verdict and step.kind not in ASIDES and (step.kind != StepKind.FOR_EACH or _is_inline(step))
        if step.failed and (copied or not verdict):
            failure_spans.append((*span, step.failed if verdict else 1))
        if copied and len(step.outputs) < step.succeeded:
            result_spans.append(span)
        elif copied:
            for job_id, output, _, _ in sorted(step.outputs):
                index = job_id % JOB_STRIDE
                results[step.id].append((job_id, step.items(index, index + 1)[0], output))
    for found, sql, names, spans in (
        (results, aggregates.RESULTS, ("first", "stop"), result_spans),
        (failures, aggregates.FAILURES + " LIMIT :most", ("first", "stop", "most"), failure_spans),
    ):
        if spans:
            changes.write_jobs()
            for row in changes.session.query_each(sql, names, spans):
                found[row[0] // JOB_STRIDE].append(row)
    return results, failures


def _settle(changes: Changes, step: StepRow, results: list[Row], failures: list[Row]) -> None:
    run, plan = step.run, step.plan
    if step.succeeded + step.failed < step.total:
        abandon(changes, step, JobStatus.SUPERSEDED)
        fill_narrow(changes, step)  # Now, because the state that holds its items is about to change.
    if step.kind == StepKind.FOR_EACH:
        update = _aggregate(step, results, failures)
        add_signal(changes, step, signals.for_each_settled, step=step.id)
    else:
        update = {key: value for _, _, output in results for key, value in codec.split_state(output).items()}
    jump = update.pop(_NEXT_STEP, None)
    if update:
        state = run.contents.state | update
        try:
            codec.check_size(state)
        except SerializationError as error:
            return _fail_run(changes, step, f"Step {step.name!r} failed: {error}")
        run.replace_state(state)

    if plan.reducer:
        return add_reducer(changes, step, plan.reducer)
    position = step.position + 1 if jump is None else run.contents.plan.positions[codec.decode(jump)]
    if position == len(run.contents.plan.steps):
        end_run(changes, step, RunStatus.COMPLETED)
        return add_signal(changes, step, signals.workflow_completed)
    if run.visits >= (limit := conf.get().MAX_TRANSITIONS):
        error_text = f"The run has visited MAX_TRANSITIONS ({limit:,}) steps, and stopped after {step.name!r}."
        return _fail_run(changes, step, error_text)
    return changes.add(new_visit(run, position, changes.now))


def _aggregate(step: StepRow, results: list[Row], failures: list[Row]) -> Entries:
    """The state's new entry: a copy if that is small and the state has room for it, or else a reference."""
    key = codec.encode(step.plan.result_key)
    if _is_inline(step):
        winner = [row for row in results if row[0] % JOB_STRIDE == step.winner_index]
        counts = step.total, step.succeeded, step.failed
        copy = aggregates.write(
            step.plan.mode, step.plan.quorum, counts, settled=True, winner=winner, results=results, failures=failures
        )
        with suppress(SerializationError):
            codec.check_size(step.run.contents.state | {key: copy})
            return {key: copy}
    return {key: aggregates.reference(step.id)}


def _explain(step: StepRow, failures: list[Row]) -> str:
    subject = f"{'The reducer of step' if step.kind == StepKind.REDUCER else 'Step'} {step.name!r} failed"
    needed = step.plan.needed
    if not failures:
        where = f"state[{step.plan.items_key!r}]"
        return f"{subject}: " + (
            step.error or f"it needs {needed:,} to succeed, but {where} makes {step.total:,} branches."
        )
    job_id, _, error_type, message = failures[0]
    cause = f"{error_type}: {message}" if message else error_type
    if step.kind not in (StepKind.FOR_EACH, StepKind.PARALLEL):
        return f"{subject}: {cause}"
    count = f"{step.failed:,} of {step.total:,} branches failed"
    if step.plan.quorum:
        count += f", so the quorum of {needed:,} cannot be reached"
    elif tolerated := completion.tolerated(step.plan.options.max_failures, step.total):
        count += f", and max_failures allows {tolerated:,}"
    return f"{subject}: {count}. Branch {job_id % JOB_STRIDE}: {cause}"


def _fail_run(changes: Changes, step: StepRow, error: str) -> None:
    run = step.run
    end_run(changes, step, RunStatus.FAILED)
    run.extra["error"] = error
    add_signal(changes, step, signals.workflow_failed, error=error)
    if step.running:
        changes.hints.add(WORK_STOPPED)
    if run.contents.plan.on_failure and not run.cleanup:
        run.cleanup = Cleanup.OWED.value
        step.argument = json.dumps({"error": error, "number": step.number})


def end_run(changes: Changes, step: StepRow, status: RunStatus) -> None:
    step.run.status = status.value
    step.run.extra["finished_at"] = timezone.now()
    changes.ended_runs.append(step.run)


def _end_aside(changes: Changes, step: StepRow) -> None:
    run = step.run
    if step.kind == StepKind.ON_FAILURE:
        run.cleanup = Cleanup.NONE.value
        if run.status == RunStatus.RUNNING:
            # It was retried meanwhile, and its step has waited for this.
            sql = f"UPDATE {STEPS} SET wake_us = :now WHERE workflow_id = :run AND number = :number"
            changes.session.defer(sql, now=changes.now, run=run.id, number=run.current_number)
            changes.hints.add(WORK_READY)
            changes.again = True

"""What follows from an attempt that did not succeed: whether it costs an attempt, and when the job runs again."""

import hashlib
from typing import NamedTuple

from django_queuety import conf
from django_queuety.definition import backoff
from django_queuety.engine import rates
from django_queuety.engine.messages import End, Failure, Outcome
from django_queuety.store.changes import Changes
from django_queuety.store.jobs import AttemptRow, JobRow
from django_queuety.store.rows import LockedStep
from django_queuety.units import SECOND, to_us
from django_queuety.vocabulary import JobStatus, Pool

ISOLATE_AFTER_LOSSES = 2
FREE_DEFERRALS = 1000
FREE_INTERRUPTIONS = 10
# By then a job has been the only suspect on its worker several times: see `suspects`.
FREE_SUSPICION = 7
# A worker that comes back clears its jobs of suspicion. A job that silences its worker every time must still end.
FREE_ABANDONMENTS = 100
IMPORT_RETRY_US = SECOND


class Setback(NamedTuple):
    """A job's failure, for the worker's log."""

    step: LockedStep
    branch: int
    failure: Failure
    final: bool


class _Ruling(NamedTuple):
    job: JobRow  # With the setback counted.
    is_free: bool  # It costs no attempt.
    delay_us: int = 0
    remark: str = ""  # To add to the failure's message if it is not free.


def cause_of(failure: Failure) -> int:
    """The same number for failures of one type at one place in the code."""
    digest = hashlib.blake2b(f"{failure.error_type}\n{failure.place}".encode(), digest_size=6).digest()
    return int.from_bytes(digest)


def note_import(step: LockedStep) -> None:
    """A handler has run, so the wait for a worker that can import it is over."""
    if step.unimportable_us is not None:
        step.unimportable_us = None
        step.error = step.error if step.finished_us else ""


def apply(changes: Changes, step: LockedStep, job: JobRow, outcome: Outcome) -> list[Setback]:
    """Requeue or fail one job. Returns its setback, if it is worth a line in the log."""
    if step.plan.undo and outcome.may_have_run and not step.atomic:
        job = job._replace(has_run=True, stored_output=outcome.output or job.stored_output)
    if outcome.end == End.RETURNED:
        _requeue(changes, step, job, 0)
        return []
    failure: Failure = outcome.payload
    options, attempt = step.plan.handler(outcome.index).options, job.failures + 1
    job, is_free, delay_us, remark = _rule(changes, step, job, outcome.end, failure)
    if remark and not is_free:
        failure = failure._replace(message=f"{failure.message.rstrip('.')}. {remark}")
    job = job._replace(
        error_type=failure.error_type,
        error_message=failure.message,
        started_us=job.started_us if outcome.started_us is None else outcome.started_us + changes.clock_offset,
        finished_us=changes.now if outcome.finished_us is None else outcome.finished_us + changes.clock_offset,
    )
    if not is_free or outcome.end not in (End.DEFERRED, End.UNIMPORTABLE):
        changes.jobs.add_attempt(_attempt_row(step, job, failure, counted=not is_free))
    final = not is_free and (outcome.end in (End.FATAL, End.UNIMPORTABLE) or attempt >= options.max_attempts)
    if not is_free:
        job = job._replace(failures=attempt)
        delay_us = max(delay_us, to_us(backoff.delay(options.backoff, options.backoff_base, attempt)))
    if final:
        changes.jobs.rewrite(job._replace(status=JobStatus.FAILED.value, cause=cause_of(failure)))
        step.failed += 1
        step.result_bytes += len(failure.message)
    else:
        _requeue(changes, step, job, delay_us)
    return [] if is_free and outcome.end == End.DEFERRED else [Setback(step, outcome.index, failure, final)]


def _rule(changes: Changes, step: LockedStep, job: JobRow, end: End, failure: Failure) -> _Ruling:
    """Most setbacks that are not the handler's own failure are free, each up to a limit."""
    if end == End.UNIMPORTABLE:
        step.unimportable_us = step.unimportable_us or changes.now
        step.error = step.error if step.finished_us else failure.message
        left = step.unimportable_us + to_us(conf.get().IMPORT_GRACE) - changes.now
        return _Ruling(job, left > 0, min(left, IMPORT_RETRY_US))
    if end == End.ABANDONED:
        suspicion = (job.suspicion or 0) + 1
        job = job._replace(abandonments=job.abandonments + 1, suspicion=suspicion)
        is_free = suspicion <= FREE_SUSPICION and job.abandonments <= FREE_ABANDONMENTS
        remark = f"That has happened {job.abandonments} times while this job ran, so it is the likely cause."
        return _Ruling(job, is_free, remark=remark)
    note_import(step)
    if end == End.DEFERRED:
        if key := step.plan.options.rate_key:
            rates.hold(changes, key, changes.now + to_us(failure.delay))
        # A signal's job is put off only while its receiver is busy.
        is_free = job.deferrals < FREE_DEFERRALS or step.pool == Pool.SIGNAL
        remark = (
            f"Only a job's first {FREE_DEFERRALS:,} RetryAfter are free, so this one costs an attempt."
            " Ask for longer delays, or retry the run, which starts the count again."
        )
        return _Ruling(job._replace(deferrals=job.deferrals + 1), is_free, to_us(failure.delay), remark)
    if end == End.INTERRUPTED:
        delay_us = min(SECOND // 20 * 2 ** min(job.interruptions, 10), 5 * SECOND)
        return _Ruling(
            job._replace(interruptions=job.interruptions + 1), job.interruptions < FREE_INTERRUPTIONS, delay_us
        )
    if end in (End.CRASHED, End.FROZEN):
        # A job that has been lost often enough runs alone, so its process's death is its own doing.
        losses = max(job.losses + 1, ISOLATE_AFTER_LOSSES if end == End.FROZEN else 0)
        return _Ruling(job._replace(losses=losses), job.losses < ISOLATE_AFTER_LOSSES)
    return _Ruling(job, is_free=False)


def _attempt_row(step: LockedStep, job: JobRow, failure: Failure, *, counted: bool) -> AttemptRow:
    return AttemptRow(
        step_id=step.id,
        job_id=job.id,
        number=job.failures + 1,
        counted=counted,
        worker_id=job.worker_id,
        error_type=failure.error_type,
        error_message=failure.message,
        place=failure.place,
        traceback=failure.traceback,
        started_us=job.started_us,
        finished_us=job.finished_us,
    )


def _requeue(changes: Changes, step: LockedStep, job: JobRow, delay_us: int) -> None:
    due = changes.now + delay_us
    changes.jobs.rewrite(job._replace(status=JobStatus.PENDING.value, due_us=due))
    step.retry_us = min(due, step.retry_us or due)

"""Recording how attempts ended."""

import hashlib
from collections import Counter, defaultdict
from operator import itemgetter
from typing import NamedTuple

from django_queuety import backoff, conf
from django_queuety.engine import rates
from django_queuety.engine.changes import AttemptRow, Changes, JobRow, Setback
from django_queuety.engine.messages import End, Failure, LeaseKey, Outcome, Reports
from django_queuety.engine.rows import JOBS, StepRow
from django_queuety.units import SECOND, to_us
from django_queuety.vocabulary import JOB_STRIDE, JobStatus, StepKind

ISOLATE_AFTER_LOSSES = 2
FREE_DEFERRALS = 1000
FREE_INTERRUPTIONS = 10
# Nobody knows which job, if any, killed a whole worker, and running alone in a process would not tell.
# A long job can be unlucky many times, but one that is there every time must still end.
FREE_ABANDONMENTS = 100
IMPORT_RETRY_US = SECOND

# The lock makes an atomic handler that is about to commit either finish first or be refused.
_READ = (
    "SELECT id, status, failures, losses, deferrals, interruptions, abandonments, error_type, error_message,"
    f" worker_id, stored_output, started_us, finished_us FROM {JOBS} WHERE id IN :ids FOR NO KEY UPDATE"
)


class _Stored(NamedTuple):
    """A row of _READ. The output and the finish are there only if an atomic handler has committed."""

    job: JobRow
    worker: int | None
    output: str
    started_us: int
    finished_us: int


def cause_of(failure: Failure) -> int:
    """The same number for failures of one type at one place in the code."""
    digest = hashlib.blake2b(f"{failure.error_type}\n{failure.place}".encode(), digest_size=6).digest()
    return int.from_bytes(digest)


def record(changes: Changes, reports: Reports) -> None:
    """Apply the outcomes whose branches are still under the lease that they ran under. Others are refused."""
    accepted: dict[StepRow, list[tuple[Outcome, set[int]]]] = defaultdict(list)
    unsuccessful = []
    for (step_id, token), outcomes in reports.items():
        if step := changes.steps.get(step_id):
            held = step.held.held(token)
            accepted[step] += [(outcome, held) for outcome in outcomes if outcome[0] in held]
            unsuccessful += [step.first_job + outcome[0] for outcome in outcomes if outcome[1] and outcome[0] in held]
    jobs = {}
    if unsuccessful:
        changes.write_jobs()
        jobs = {row[0]: _Stored(JobRow(*row[:-4]), *row[-4:]) for row in changes.session.query(_READ, ids=unsuccessful)}

    for step, entries in accepted.items():
        if step.plan.needed or step.winner_index is None:
            entries.sort(key=lambda entry: entry[0].finished_us or 0)
        first, offset, enough = step.first_job, changes.clock_offset, step.plan.needed or step.total
        # What ended after the deadline is left for `expire`, which marks its own outcomes with no time.
        too_late = max(0, step.deadline_us - offset) if step.deadline_us else float("inf")
        known, causes = len(step.outputs), Counter[int]()
        for (index, end, payload, started, finished), held in entries:
            if step.succeeded == enough:
                break
            if index not in held or (finished or 0) > too_late:
                continue
            held.remove(index)
            step.running -= 1
            if end == End.SUCCEEDED:
                step.outputs.append((first + index, payload, started + offset, finished + offset))
            elif (stored := jobs[first + index]).job.status == JobStatus.SUCCEEDED:
                # An atomic handler committed, whatever became of its worker afterwards.
                step.outputs.append((first + index, stored.output, stored.started_us, stored.finished_us))
            else:
                began = started + offset if started else stored.started_us
                times = began, finished + offset if finished else changes.now
                if cause := _set_back(changes, step, stored.job, stored.worker, End(end), payload, times):
                    causes[cause] += 1
                continue
            step.succeeded += 1
        if fresh := step.outputs[known:]:
            changes.succeeded_jobs += fresh
            step.result_bytes += sum(map(len, map(itemgetter(1), fresh)))
            if step.winner_index is None:
                step.winner_index = fresh[0][0] % JOB_STRIDE
            _note_import(step)
        for cause, count in causes.items():
            step.count_failures(cause, count)


def _note_import(step: StepRow) -> None:
    """A handler has run, so the wait for a worker that can import it is over."""
    if step.unimportable_us is not None:
        step.unimportable_us = None
        step.error = step.error if step.finished_us else ""


def _set_back(
    changes: Changes,
    step: StepRow,
    job: JobRow,
    worker: int | None,
    end: End,
    failure: Failure,
    times: tuple[int | None, int],
) -> int | None:
    """Requeue or fail one job. Returns its cause if it failed for good."""
    if end == End.RETURNED:
        _requeue(changes, step, job, 0)
        return None
    index, attempt = job.id % JOB_STRIDE, job.failures + 1
    options = step.plan.handler(index).options
    job = job._replace(
        error_type=failure.error_type, error_message=failure.message, started_us=times[0], finished_us=times[1]
    )
    job, end, delay_us = _excuse(changes, step, job, end, failure)
    counted = end in (End.FAILED, End.FATAL)
    final = end == End.FATAL or (counted and attempt >= options.max_attempts)
    if end not in (End.DEFERRED, End.UNIMPORTABLE):
        changes.attempts.append(AttemptRow(step.id, job.id, attempt, counted, worker, *failure[:4], *times))
    if end != End.DEFERRED:
        changes.setbacks.append(Setback(step, index, failure, final))
    if counted:
        job = job._replace(failures=attempt)
        delay_us = max(delay_us, to_us(backoff.delay(options.backoff, options.backoff_base, attempt)))
    if not final:
        _requeue(changes, step, job, delay_us)
        return None
    cause = cause_of(failure)
    changes.rewritten_jobs.append(job._replace(status=JobStatus.FAILED.value, cause=cause))
    step.failed += 1
    step.result_bytes += len(failure.message)
    return cause


def _excuse(changes: Changes, step: StepRow, job: JobRow, end: End, failure: Failure) -> tuple[JobRow, End, int]:
    """Count a setback that is free up to a limit. Past it, the end becomes a failure. Also gives the delay."""
    if end == End.UNIMPORTABLE:
        step.unimportable_us = step.unimportable_us or changes.now
        step.error = step.error if step.finished_us else failure.message
        left = step.unimportable_us + to_us(conf.get().IMPORT_GRACE) - changes.now
        return job, end if left > 0 else End.FATAL, min(left, IMPORT_RETRY_US)
    if end != End.ABANDONED:
        _note_import(step)
    if end == End.DEFERRED:
        if key := step.plan.options.rate_key:
            rates.hold(changes, key, changes.now + to_us(failure.delay))
        free = job.deferrals < FREE_DEFERRALS or step.kind == StepKind.SIGNAL  # It waits for a busy receiver.
        return job._replace(deferrals=job.deferrals + 1), end if free else End.FAILED, to_us(failure.delay)
    if end == End.ABANDONED:
        free = job.abandonments < FREE_ABANDONMENTS
        return job._replace(abandonments=job.abandonments + 1), end if free else End.FAILED, 0
    if end == End.INTERRUPTED:
        free = job.interruptions < FREE_INTERRUPTIONS
        delay = min(SECOND // 20 << min(job.interruptions, 10), 5 * SECOND)
        return job._replace(interruptions=job.interruptions + 1), end if free else End.FAILED, delay
    if end in (End.CRASHED, End.FROZEN):
        # A job that has been lost often enough runs alone, so its process's death is its own doing.
        free = job.losses < ISOLATE_AFTER_LOSSES
        losses = max(job.losses + 1, ISOLATE_AFTER_LOSSES if end == End.FROZEN else 0)
        return job._replace(losses=losses), end if free else End.FAILED, 0
    return job, end, 0


def _requeue(changes: Changes, step: StepRow, job: JobRow, delay_us: int) -> None:
    due = changes.now + delay_us
    changes.rewritten_jobs.append(job._replace(status=JobStatus.PENDING.value, due_us=due))
    step.retry_us = min(due, step.retry_us or due)


def end_leases(changes: Changes, step: StepRow, end: End, failure: Failure | None = None) -> None:
    """Record the same end for every running branch."""
    record(
        changes,
        {
            LeaseKey(step.id, token): [Outcome(index, end, failure) for index in sorted(step.held.held(token))]
            for token in step.held.owners()
        },
    )

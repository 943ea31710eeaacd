"""Recording how attempts ended. `setbacks` decides what follows from one that did not succeed."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import repeat
from math import inf

from django_queuety.engine import setbacks
from django_queuety.engine.messages import End, Failure, LeaseKey, Outcome, Reports
from django_queuety.engine.setbacks import Setback
from django_queuety.store.changes import Changes
from django_queuety.store.jobs import JobRow
from django_queuety.store.rows import LockedStep
from django_queuety.vocabulary import JobStatus

_SUCCESS = ("id", "stored_output", "started_us", "finished_us")
_PARKED_SUCCESS = ("id", "stored_output", "finished_us")
_SUCCEEDED = {"status": JobStatus.SUCCEEDED.value, "error_type": "", "error_message": ""}
_SUCCESSFUL = End.SUCCEEDED  # Looking a member up in its class is slow enough to show here.

# An outcome, with the indexes that its lease still holds.
_Held = tuple[Outcome, set[int]]


def record(changes: Changes, reports: Reports) -> list[Setback]:
    """Apply the outcomes whose branches are still under the lease that they ran under. Others are refused."""
    accepted: dict[LockedStep, list[_Held]] = defaultdict(list)
    unsuccessful = []
    for (step_id, token), outcomes in reports.items():
        if step := changes.steps.get(step_id):
            held = step.live_leases.held(token)
            if step.stopping_leases:  # A branch that is under both leases is being ended from outside just now.
                _note_stops(step, step.stopping_leases.held(token), [one for one in outcomes if one.index not in held])
            current = [outcome for outcome in outcomes if outcome.index in held]
            accepted[step] += zip(current, repeat(held))
            unsuccessful += [step.job_id(outcome.index) for outcome in current if outcome.end != _SUCCESSFUL]
    jobs = changes.jobs.lock(unsuccessful)
    return [setback for step, entries in accepted.items() for setback in _record_step(changes, step, entries, jobs)]


def _note_stops(step: LockedStep, stopping: set[int], outcomes: list[Outcome]) -> None:
    for outcome in outcomes:
        if outcome.index in stopping:
            stopping.remove(outcome.index)
            step.late[outcome.index] = outcome


def _record_step(changes: Changes, step: LockedStep, entries: list[_Held], jobs: dict[int, JobRow]) -> list[Setback]:
    if step.plan.needed or step.winner_index is None:
        entries.sort(key=_finish_of)
    first, offset, enough = step.job_id(0), changes.clock_offset, step.plan.needed or step.total
    too_late = inf if step.deadline_us is None else step.deadline_us - offset
    successes: list[tuple[int, str, int | None, int | None]] = []  # Plain rows of _SUCCESS, since this loop is hot.
    parked: list[tuple[int, str, int]] = []
    found = []
    for outcome, held in entries:
        index, end, output, started, finished = outcome
        if index not in held:  # It was reported twice.
            continue
        if step.succeeded == enough or (finished is not None and finished > too_late):
            step.late[index] = outcome  # `stop` will end it, with the others that have lost the race or are overdue.
            continue
        held.remove(index)
        step.running -= 1
        if end == _SUCCESSFUL and started is not None and finished is not None:
            successes.append((first + index, output, started + offset, finished + offset))
        elif end == _SUCCESSFUL:  # It was parked, and its row has its start already.
            parked.append((first + index, output, changes.now if finished is None else finished + offset))
        elif (job := jobs[first + index]).status == JobStatus.SUCCEEDED:
            # An atomic handler committed, whatever became of its worker afterwards.
            output = job.stored_output or ""
            successes.append((job.id, output, job.started_us, job.finished_us))
        else:
            found += setbacks.apply(changes, step, job, outcome)
            continue
        step.succeeded += 1
        step.result_bytes += len(output)
        step.outputs[index] = output

    if successes or parked:
        changes.jobs.update(_SUCCESS, successes, **_SUCCEEDED)
        changes.jobs.update(_PARKED_SUCCESS, parked, **_SUCCEEDED)
        if step.winner_index is None:
            step.winner_index = next(iter(step.outputs))
        setbacks.note_import(step)
    for cause, count in Counter(setbacks.cause_of(setback.failure) for setback in found if setback.final).items():
        step.count_failures(cause, count)
    return found


def _finish_of(entry: _Held) -> int:
    """A lease that is taken back has no time. It comes first, since its atomic jobs may have committed long ago."""
    outcome, _ = entry
    return outcome.finished_us or 0


def end_leases(changes: Changes, step: LockedStep, end: End, failure: Failure | None = None) -> list[Setback]:
    """Record the same end for every running branch."""
    leases = step.live_leases
    reports = {LeaseKey(step.id, token): same_end(leases.held(token), end, failure) for token in leases.owners()}
    return record(changes, reports)


def same_end(indexes: Iterable[int], end: End, failure: Failure | None = None) -> list[Outcome]:
    return [Outcome(index, end, failure) for index in sorted(indexes)]

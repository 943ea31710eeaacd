"""Keeping a fault with its run.

A tick serves many runs in one transaction, so one row that the database refuses, or that trips a bug, rolls back them
all. The steps of that tick then come under inquiry. Ordinary ticks go on without them, and between those, trials find
the culprit:

1. A group of steps is halved until the step at fault stands alone.
2. Its outcomes are recorded apart from all else, and halved in the same way. An outcome that is refused by itself
   becomes a failure of its job, which says why.
3. The step is judged and claimed from. If that is what is refused, the step fails, and its run says why.
4. If even that is refused, or the step still has an outcome that cannot be recorded in any form, the step is set aside
   for a while, and the worker says that it cannot record.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice

from django.db import Error

from django_queuety.engine.agenda import Agenda, StepFault, Tick
from django_queuety.engine.messages import End, Failure, LeaseKey, Outcome, Reports
from django_queuety.text import printable, summary_of, to_ascii
from django_queuety.units import SECOND, monotonic_us

logger = logging.getLogger("django_queuety")

_STRIKES = 2  # A timeout can be bad luck, so nothing is blamed for one refusal.
_SET_ASIDE_US = 5 * SECOND
_REFUSED = "OutcomeRefused"  # The `error_type` of a job whose outcome could not be stored.


class _Stage(Enum):
    GROUP = auto()
    RECORD = auto()
    ADVANCE = auto()
    FAIL = auto()


@dataclass
class _Trial:
    step_ids: list[int]  # Only a group has more than one.
    stage: _Stage
    most: int = 0  # How many outcomes to record at once, or 0 for all.
    strikes: int = 0
    reason: str = ""
    run_id: int | None = None  # Known once its one step has been refused.
    original: tuple[LeaseKey, Outcome] | None = None  # The outcome for which a plainer one is being tried.


@dataclass(frozen=True)
class _SetAside:
    until_us: int
    reason: str


class Faults:
    def __init__(self) -> None:
        self._trials: deque[_Trial] = deque()
        self._is_trials_turn = False
        self._set_aside: dict[int, _SetAside] = {}  # By step id.

    @property
    def trouble(self) -> str:
        """Why some step has been set aside, or nothing."""
        return next((entry.reason for entry in self._set_aside.values()), "")

    def contain(self, transact: Callable[[Agenda], Tick], agenda: Agenda) -> Tick:
        """Run one transaction: the next trial, or the agenda without the steps that are under inquiry."""
        if self._trials and self._is_trials_turn:
            return self._run_trial(transact, agenda.reports)
        now = monotonic_us()
        avoided = {step_id for trial in self._trials for step_id in trial.step_ids}
        avoided |= {step_id for step_id, entry in self._set_aside.items() if entry.until_us > now}
        chosen, kept = _split(agenda.reports, avoided) if avoided else (agenda.reports, {})
        self._is_trials_turn = True
        try:
            tick = transact(replace(agenda, reports=chosen, avoided=avoided))
        except StepFault as fault:
            self._trials.extendleft(reversed(_narrow(list(fault.run_ids))))
            return Tick(unrecorded=agenda.reports, again=True)
        self._set_aside = {step_id: entry for step_id, entry in self._set_aside.items() if step_id in avoided}
        tick.unrecorded |= kept
        tick.again |= bool(self._trials)
        return tick

    def _run_trial(self, transact: Callable[[Agenda], Tick], reports: Reports) -> Tick:
        trial = self._trials[0]
        others, own = _split(reports, set(trial.step_ids))
        if trial.stage is _Stage.RECORD and not any(own.values()):
            trial.stage, trial.strikes = _Stage.ADVANCE, 0
        chosen, later = _choose(trial, own)
        agenda = Agenda(
            chosen,
            only=trial.step_ids,
            record_only=trial.stage is _Stage.RECORD,
            obstacle=trial.reason if trial.stage is _Stage.FAIL else "",
        )
        try:
            tick = transact(agenda)
        except StepFault as fault:
            return Tick(unrecorded=others | self._after_fault(trial, fault, own, chosen), again=True)
        # Ordinary ticks get a turn after each trial that passes. One that fails is followed up at once, while the
        # slots that its claim may have needed are still free.
        self._is_trials_turn = False
        if trial.stage is _Stage.RECORD and tick.views:
            trial.most, trial.strikes, trial.original = 2 * trial.most, 0, None
        else:
            self._trials.popleft()
            if trial.stage is _Stage.FAIL and any(later.values()):  # They would roll back every ordinary tick.
                self._set_step_aside(trial)
        for key, outcomes in later.items():
            tick.unrecorded[key] = tick.unrecorded.get(key, []) + outcomes
        tick.unrecorded |= others
        tick.again = True
        return tick

    def _after_fault(self, trial: _Trial, fault: StepFault, own: Reports, chosen: Reports) -> Reports:
        """Narrow the inquiry. Returns the trial's outcomes, with any that is to blame replaced."""
        count = sum(map(len, chosen.values()))
        if trial.stage is _Stage.GROUP:
            self._trials.popleft()
            self._trials.extendleft(reversed(_narrow(trial.step_ids)))
            return own
        if count > 1:
            trial.most = count // 2
            return own
        trial.most, trial.strikes = 1, trial.strikes + 1
        if trial.strikes < _STRIKES:
            return own

        error, [step_id] = fault.__cause__ or fault, trial.step_ids
        trial.strikes, trial.run_id, reason = 0, fault.run_ids.get(step_id, trial.run_id), _reason(error)
        if trial.stage is _Stage.RECORD:
            [(key, [outcome])] = chosen.items()
            if substitute := _substitute(outcome, reason):
                trial.original = trial.original or (key, outcome)
                return _replaced(own, key, substitute)
            if trial.original:  # No plainer outcome has helped, so this one was not to blame.
                own = _replaced(own, *trial.original)
        if not isinstance(error, Error) and step_id not in self._set_aside:
            logger.error("A bug in django_queuety stopped run %s.", trial.run_id, exc_info=error)
        trial.reason = reason
        if trial.stage is _Stage.FAIL:
            self._set_step_aside(trial)
            self._trials.popleft()
        trial.stage = _Stage.FAIL
        return own

    def _set_step_aside(self, trial: _Trial) -> None:
        [step_id], reason = trial.step_ids, f"Run {trial.run_id}: {trial.reason}"
        if step_id not in self._set_aside:
            logger.error("A step cannot be recorded, and is set aside. %s", printable(reason))
        self._set_aside[step_id] = _SetAside(monotonic_us() + _SET_ASIDE_US, reason)


def _narrow(step_ids: list[int]) -> list[_Trial]:
    """The trials that follow from a fault among these steps."""
    half = len(step_ids) // 2
    parts = [part for part in (step_ids[:half], step_ids[half:]) if part]
    return [_Trial(part, _Stage.GROUP if len(part) > 1 else _Stage.RECORD) for part in parts]


def _split(reports: Reports, step_ids: set[int]) -> tuple[Reports, Reports]:
    """The reports of other steps, and those of these steps."""
    theirs = {key: outcomes for key, outcomes in reports.items() if key.step_id in step_ids}
    return {key: outcomes for key, outcomes in reports.items() if key not in theirs}, theirs


def _choose(trial: _Trial, own: Reports) -> tuple[Reports, Reports]:
    """The outcomes that the trial records, and those that it leaves for later."""
    if trial.stage is _Stage.GROUP:
        return own, {}
    if trial.stage is not _Stage.RECORD:
        return {}, own
    outcomes = ((key, outcome) for key, found in own.items() for outcome in found)
    chosen: Reports = {}
    later: Reports = {}
    for part, entries in ((chosen, islice(outcomes, trial.most or None)), (later, outcomes)):
        for key, outcome in entries:
            part.setdefault(key, []).append(outcome)
    return chosen, later


def _replaced(reports: Reports, key: LeaseKey, outcome: Outcome) -> Reports:
    return reports | {key: [outcome if one.index == outcome.index else one for one in reports[key]]}


def _reason(error: BaseException) -> str:
    """It follows "Step 'name' failed: "."""
    if isinstance(error, Error):
        return f"the database refused to store it ({summary_of(error)})."
    return f"the engine could not process it ({summary_of(error)})."


def _substitute(outcome: Outcome, reason: str) -> Outcome | None:
    """What to record in place of an outcome that was refused. None if there is nothing plainer to try."""
    failure = outcome.payload
    if isinstance(failure, Failure):
        # The database's encoding may lack one of its characters.
        plain = Failure(*(to_ascii(part) if isinstance(part, str) else part for part in failure))  # type: ignore[arg-type]
        if plain != failure:
            return outcome._replace(payload=plain)
        if failure.error_type == _REFUSED:
            return None
    what = f"output of {len(failure):,} bytes" if outcome.end == End.SUCCEEDED else "outcome"
    return outcome._replace(end=End.FATAL, payload=Failure(_REFUSED, f"The attempt's {what} is lost: {reason}"))

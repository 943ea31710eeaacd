"""A worker's log: a line for each run and each distinct failure, never one for each branch."""

import logging
from dataclasses import dataclass

from django_queuety.engine.agenda import Tick
from django_queuety.engine.setbacks import Setback
from django_queuety.runner.failure_log import QUIET_US, Logged, Repeated, for_log, level, verdict
from django_queuety.text import printable
from django_queuety.units import monotonic_us
from django_queuety.vocabulary import RunStatus

logger = logging.getLogger("django_queuety")


def configure(verbosity: int) -> None:
    """Log to standard error, unless the project's LOGGING already takes these records."""
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.WARNING if verbosity == 0 else logging.INFO if verbosity == 1 else logging.DEBUG)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


@dataclass(slots=True)
class _Repeats:
    until_us: int
    count: int = 0
    last_run: int = 0
    logged_level: int = logging.NOTSET  # The highest at which the coordinator has logged one of them.


class TickLog:
    def __init__(self) -> None:
        self._repeats: dict[tuple[str, str, str], _Repeats] = {}

    def write(self, tick: Tick) -> None:
        # A child's failure has been logged where it happened.
        for setback in (one for one in tick.setbacks if not one.step.plan.has_children):
            self._write_setback(setback)
        for run in tick.ended_runs:
            if run.parent_id is not None:  # There may be a million, and their root gets a line.
                logger.debug("Run %s (%s), a child of run %s, is %s.", run.id, run.name, run.parent_id, run.status)
            elif run.status == RunStatus.FAILED:
                logger.error("Run %s (%s) failed. %s", run.id, run.name, printable(str(run.error)))
            else:
                logger.info("Run %s (%s) completed.", run.id, run.name)
        for claim in tick.leases if logger.isEnabledFor(logging.DEBUG) else ():
            logger.debug(
                "Claimed %d of run %s, step %s.",
                len(claim.branches),
                claim.assignment.workflow_id,
                claim.assignment.name,
            )

    def summarise(self, *, everything: bool = False) -> None:
        now = monotonic_us()
        for key, repeats in list(self._repeats.items()):
            if everything or repeats.until_us < now:
                del self._repeats[key]
                if repeats.count:
                    step, error_type, place = map(printable, key)
                    where = f" at {place}" if place else ""
                    attempts = counted(repeats.count, "more attempt")
                    logger.warning(
                        "%s of step %s ended in %s%s, the last in run %s.",
                        attempts,
                        step,
                        error_type,
                        where,
                        repeats.last_run,
                    )

    def _write_setback(self, setback: Setback) -> None:
        step, failure = setback.step, setback.failure
        key = step.name, failure.error_type, failure.place
        if key not in self._repeats:
            self._repeats[key] = _Repeats(monotonic_us() + QUIET_US)
        repeats = self._repeats[key]
        if isinstance(failure, Logged):
            return
        if isinstance(failure, Repeated) or level(setback.final) <= repeats.logged_level:
            repeats.count += 1
            repeats.last_run = step.run.id
            return
        # No handler's process has logged this one. It is a timeout or a lost process, for instance.
        repeats.logged_level = level(setback.final)
        logger.log(
            repeats.logged_level,
            "Run %s (%s), step %s, branch %s %s: %s%s",
            step.run.id,
            step.run.name,
            step.name,
            setback.branch,
            verdict(setback.final),
            printable(f"{failure.error_type}: {failure.message}"),
            for_log(failure),
        )

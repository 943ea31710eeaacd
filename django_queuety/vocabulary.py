"""The fixed words that rows hold."""

from enum import StrEnum

from django.db.models import TextChoices
from django.utils.translation import gettext_lazy as _

# A job's id is `step id * JOB_STRIDE + index`. So the primary key alone keeps each index unique,
# a step's jobs are one range of it, and the engine never has to ask the database for a job's id.
JOB_STRIDE = 100_000_000


class ForEachMode(StrEnum):
    """When a fan-out has succeeded."""

    ALL = "all"
    FIRST_SUCCESS = "first_success"
    QUORUM = "quorum"


class RunStatus(TextChoices):
    RUNNING = "running", _("running")
    PAUSED = "paused", _("paused")
    COMPLETED = "completed", _("completed")
    FAILED = "failed", _("failed")
    CANCELLED = "cancelled", _("cancelled")


LIVE = (RunStatus.RUNNING.value, RunStatus.PAUSED.value)


class StepStatus(TextChoices):
    RUNNING = "running", _("running")
    SUCCEEDED = "succeeded", _("succeeded")
    FAILED = "failed", _("failed")
    CANCELLED = "cancelled", _("cancelled")


class JobStatus(TextChoices):
    PENDING = "pending", _("waiting")
    RUNNING = "running", _("running")
    SUCCEEDED = "succeeded", _("succeeded")
    FAILED = "failed", _("failed")
    SUPERSEDED = "superseded", _("superseded")
    CANCELLED = "cancelled", _("cancelled")


class StepKind(TextChoices):
    THEN = "then", "then"
    PARALLEL = "parallel", "parallel"
    FOR_EACH = "for_each", "for_each"
    REDUCER = "reducer", _("reducer")
    ON_FAILURE = "on_failure", "on_failure"
    SIGNAL = "signal", _("signal")


# The steps that a user declared. The other kinds are rows too, so that all work takes one path.
VISITS = (StepKind.THEN.value, StepKind.PARALLEL.value, StepKind.FOR_EACH.value)
# Steps that run beside the run's current step, whatever the run's status.
ASIDES = (StepKind.ON_FAILURE.value, StepKind.SIGNAL.value)


class Pool(StrEnum):
    """The kind of worker slot that a step's jobs take."""

    THREAD = "thread"
    ASYNC = "async"
    SIGNAL = "signal"


class Cleanup(StrEnum):
    """Where a run's `on_failure` handler stands. A retried step waits until it is NONE again."""

    NONE = ""
    OWED = "owed"
    RUNNING = "running"


# PostgreSQL notifications. They are hints: polling finds whatever they miss.
WORK_CHANNEL = "queuety_work"  # Its payload is WORK_READY or WORK_STOPPED.
WORK_READY = "ready"
# A dispatching process sends WORK_READY at most this often, so a worker looks once more at least this long after each.
READY_GAP_US = 3_000
WORK_STOPPED = "stopped"  # Jobs that a worker holds should stop, or not start.
ENDED_CHANNEL = "queuety_ended"  # Its payload is ids of runs, or empty for "too many to name".

"""The fixed words that rows hold."""

from enum import StrEnum

from django.db.models import TextChoices
from django.utils.translation import gettext_lazy as _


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

# The statuses that each operation accepts.
RETRYABLE = (RunStatus.FAILED.value,)
CANCELLABLE = (*LIVE, RunStatus.FAILED.value)
PAUSABLE = (RunStatus.RUNNING.value,)
RESUMABLE = (RunStatus.PAUSED.value,)
DELETABLE = tuple(status for status in RunStatus.values if status not in LIVE)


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


class Wait(StrEnum):
    """Why a running step starts no job now. A step that is ready, or has no job left to start, has none."""

    PAUSED = "paused"
    CLEANUP = "cleanup"  # The run was retried, and its `on_failure` job has yet to end.
    DELAY = "delayed"
    BACKOFF = "backoff"
    CONCURRENCY = "concurrency"
    TURN = "turn"  # It is in the line at a gate.


# The waits that come from the run. They also stop the jobs that a worker has claimed and not started.
HELD = (Wait.PAUSED.value, Wait.CLEANUP.value)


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

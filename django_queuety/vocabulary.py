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
    KEY = "key"  # An earlier run with the same `unique_key` is still being undone.
    SLEEP = "sleep"
    EVENT = "event"
    APPROVAL = "approval"
    CHILDREN = "children"


# The waits that come from the run. They also stop the jobs that a worker has claimed and not started.
HELD = (Wait.PAUSED.value, Wait.CLEANUP.value, Wait.KEY.value)


class Pool(StrEnum):
    """The kind of worker slot that a step's jobs take."""

    THREAD = "thread"
    ASYNC = "async"
    SIGNAL = "signal"


# `Step.pool` is a Pool, or else one of these. A step's ready jobs stand in line with those of the same name.
PARKED = "parked"  # Its branches take no slot. They wait for a child run, a time, an event or a person.
# The children of a wide fan-out have lines of their own, so that other runs do not wait behind them all.
BULK_LINES = {Pool.THREAD.value: "bulk thread", Pool.ASYNC.value: "bulk async"}


class Hold(StrEnum):
    """What keeps a run from going on, other than its own pause."""

    PARENT = "parent"  # Its parent is paused or has failed. The run's status is `paused`.
    BOTH = "both"  # The same, and it was also paused by itself.
    KEY = "key"  # See `Wait.KEY`.
    DELETION = "deletion"  # It is the root of a tree that has lost some of its runs to `store.prune`.


class UndoStatus(TextChoices):
    RUNNING = "running", _("running")
    DONE = "done", _("done")
    FAILED = "failed", _("failed")


class UndoMark(StrEnum):
    """What a step has to do with undoing. Other steps have no mark."""

    OWED = "owed"  # It has an undo, which runs if the run is undone.
    LOSERS = "losers"  # It is a race that was won. Its losers are to be undone now, and then it is OWED.
    ACTIVE = "active"  # It holds undo jobs, and has not succeeded yet.


class Verb(StrEnum):
    """What an inbox entry says."""

    LOOK = "look"  # Something that the run may be waiting for has happened.

    # A parent's orders to a child.
    CANCEL = "cancel"
    HOLD = "hold"
    RELEASE = "release"
    DISMISS = "dismiss"  # The child has failed and will never be retried, so its own children need not wait.
    # These three ask for an answer, to the entry's job and token.
    RETRY = "retry"  # The body is the child's definition, with each `config()` read again.
    UNDO = "undo"
    UNDO_AGAIN = "undo_again"

    # A child's answers.
    SUCCEEDED = "succeeded"  # The body is its state, unless it was asked to undo.
    FAILED = "failed"  # The body is a `Failure`, as JSON.
    REPLACE = "replace"  # It cannot be retried, and is no longer the branch's child.


class Question(StrEnum):
    """What a child owes its parent an answer to."""

    RESULT = "result"
    REPLACEMENT = "replacement"  # It answers once its undos have ended, as it does the next.
    UNDO = "undo"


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

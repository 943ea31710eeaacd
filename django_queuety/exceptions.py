"""What the package raises, and what a handler raises to steer its job."""

from datetime import datetime, timedelta

from django_queuety.units import to_delay


class QueuetyError(Exception):
    """The base of every error that the package raises."""


class DefinitionError(QueuetyError):
    """A workflow, a handler or an option is wrong."""


class SerializationError(QueuetyError):
    """A value cannot be stored."""


class InvalidTransition(QueuetyError):
    """The run's status does not allow the operation. Nothing was changed."""


class PermanentError(Exception):
    """Raise this in a handler to fail its job now, with no further attempt."""


class RetryAfter(Exception):
    """Raise this in a handler to run it again later, at no cost in attempts.

    It takes seconds, a timedelta, a datetime, or the value of a Retry-After header. With None, as for a header that
    is absent, the job waits for as long as its `backoff` says.
    """

    seconds: float | None = None

    def __init__(self, seconds: float | timedelta | datetime | str | bytes | None = None) -> None:
        if seconds is not None:
            self.seconds = to_delay(seconds)
        super().__init__(self.seconds)

    def __str__(self) -> str:
        try:
            return f"asked to run again in {to_delay(self.seconds):g} s"
        except (TypeError, ValueError):  # It names no time, or a subclass has set one that is no time.
            return "asked to run again later"

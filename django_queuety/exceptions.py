"""What the package raises, and what a handler raises to steer its job."""

from datetime import timedelta

from django_queuety.units import to_seconds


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
    """Raise this in a handler to run it again later, at no cost in attempts."""

    def __init__(self, seconds: float | timedelta) -> None:
        try:
            # A delay worked out from a date that has just passed means "now".
            self.seconds = max(0.0, to_seconds(seconds, signed=True))
        except ValueError as error:
            raise ValueError(f"RetryAfter's delay {error}, not {seconds!r}") from None
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"asked to run again in {self.seconds:g} s"

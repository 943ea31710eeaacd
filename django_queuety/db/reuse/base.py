"""What a job's clean start asks of a database."""

from contextlib import suppress
from operator import attrgetter
from typing import Any, ClassVar

from django.db.backends.base.base import BaseDatabaseWrapper

Settings = dict[str, str]  # Session settings, by name.


def driver_of(wrapper: BaseDatabaseWrapper) -> Any:
    """The driver's own connection. A backend with a SQLAlchemy pool holds a proxy for it."""
    return getattr(wrapper.connection, "driver_connection", wrapper.connection)


class ReusableConnection:
    """One open connection. This class knows no vendor, so it can vouch for none that a job has used.

    `owner` is the wrapper that opens it and that `connection_created` receivers see. No job is given that wrapper.
    """

    # It reads the attributes of the driver's connection that change how it behaves.
    driver_state: ClassVar["attrgetter[Any]"] = attrgetter("__class__")

    def __init__(self, owner: BaseDatabaseWrapper) -> None:
        self.owner = owner
        self.transactions_ended = 0  # It rises with every commit and rollback that this class can see.
        self._connect()
        self.driver = driver_of(owner)
        if not owner.autocommit:
            owner.commit()  # What the receivers set up must outlive a job's rollback.
        self._driver_state = self.driver_state(self.driver)

    def _connect(self) -> None:
        self.owner.ensure_connection()

    def _is_driver_changed(self) -> bool:
        return bool(self.driver_state(self.driver) != self._driver_state)

    @classmethod
    def prepare(cls, wrapper: BaseDatabaseWrapper) -> None:
        """Adjust a wrapper that a handler will use."""

    @classmethod
    def in_transaction(cls, wrapper: BaseDatabaseWrapper) -> bool:
        """Whether a connected wrapper has a transaction open, however it was begun."""
        return not wrapper.autocommit

    def has_written(self) -> bool:
        """Whether the open transaction may have written."""
        return True

    def watch_cursor(self, cursor: Any) -> None:
        """Take note of a new cursor of the driver, and make sure that its `closed` is true to the facts."""

    def is_outdated(self, age_seconds: float, *, must_write: bool) -> bool:
        """Whether a new connection might be able to do what this one cannot."""
        return False

    def read_settings(self) -> Settings | None:
        """What the job has set. None if it holds something that cannot be carried to another connection."""
        return None

    def apply(self, settings: Settings) -> None:
        """Put back what `read_settings` found, on this connection or on another."""

    def engine_settings(self) -> Settings:
        """The settings to restore before the engine can use its tables in a job's transaction."""
        return {}

    def reset(self) -> bool:
        """Make it as good as new. False if that cannot be done, and it must be closed."""
        return False

    def close(self) -> None:
        with suppress(Exception):  # The job may have left it in any state.
            if invalidate := getattr(self.owner.connection, "invalidate", None):
                invalidate()  # Closing would put it back in a SQLAlchemy pool, as it is.
            self.owner.close()
        with suppress(Exception):
            self.driver.close()

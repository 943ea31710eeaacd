"""Under `drain()`, what a job does to the test's PostgreSQL session, through Django or through the driver."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

import psycopg

from django_queuety.db.reuse import Settings, postgresql, statements
from django_queuety.db.reuse.statements import Effect


class SessionWatch:
    """It keeps one job's settings from everybody else, and calls `before_end` before each commit and rollback.

    A worker resets the whole session. Here that would also undo what the test has set.
    """

    def __init__(self, driver: Any, changeable: set[str], before_end: Callable[[], None]) -> None:
        """`changeable` is filled at its first use, and can then serve the other jobs on this database."""
        self.driver = driver
        self._before_end = before_end
        self._tests: Settings = {}
        self._jobs: Settings = {}
        self._patches: ExitStack | None = None
        if not changeable:
            with suppress(psycopg.Error):
                changeable.update(postgresql.changeable_names(driver))
        self._remember(changeable)

    def start(self) -> None:
        """The job is about to use the connection."""
        if self._patches is not None:
            return
        driver = self.driver
        vars(driver).setdefault("queuety_note", lambda *_: None)  # A job's cursor may outlive the watch.
        self._patches = ExitStack()
        self._patches.enter_context(
            patch.multiple(
                driver,
                queuety_note=self._note,
                cursor_factory=postgresql.watched(driver.cursor_factory),
                commit=self._announced(driver.commit),
                rollback=self._announced(driver.rollback),
            )
        )
        self._swap(self._jobs)

    def stop(self) -> None:
        """Give the session back as the test had it."""
        if self._patches is not None:
            self._patches.close()
            self._patches = None
            self._jobs = self._swap(self._tests)

    def _announced(self, end: Callable[[], None]) -> Callable[[], None]:
        def announce_and_end() -> None:
            self._before_end()
            end()

        return announce_and_end

    def _note(self, query: Any, params: object, driver: Any) -> None:
        effect, names = postgresql.read_statement(query, params, driver)
        if Effect.ENDS_TRANSACTION in effect:
            self._before_end()
        self._remember(names)

    def _remember(self, names: Iterable[str]) -> None:
        """Note the test's values of these settings, before the job can change them."""
        if new := set(names).difference(self._tests):
            with suppress(psycopg.Error):
                unset = dict.fromkeys(filter(statements.is_custom_name, new), "")
                self._tests |= unset | postgresql.current_settings(self.driver, new)

    def _swap(self, settings: Settings) -> Settings:
        if settings:
            with suppress(psycopg.Error):
                return postgresql.swap_settings(self.driver, settings)
        return {}

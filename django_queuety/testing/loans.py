"""Under `drain()` a job has wrappers of its own, as in a worker, but they borrow the test's connections."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import compat
from django_queuety.db.reuse import Settings, reusable_class
from django_queuety.runner import connections
from django_queuety.runner.connections import Loan
from django_queuety.testing.autocommit import AsIfAutocommit


class DrainLoan(Loan):
    def __init__(self, wrapper: BaseDatabaseWrapper, tests: BaseDatabaseWrapper) -> None:
        super().__init__(wrapper)
        self._tests = tests
        self._vendor = reusable_class(wrapper)
        self._guard: AsIfAutocommit | None = None
        self._settings = _JobSettings(wrapper) if wrapper.vendor == "postgresql" else None
        wrapper.settings_dict = {**tests.settings_dict, "OPTIONS": dict(tests.settings_dict["OPTIONS"])}
        # The test's instruments, such as assertNumQueries, go on seeing the handlers' queries.
        wrapper.queries_log, wrapper.force_debug_cursor = tests.queries_log, tests.force_debug_cursor
        wrapper.execute_wrappers = list(tests.execute_wrappers)
        for theirs, ours in ((wrapper.features, tests.features), (wrapper.ops, tests.ops)):
            vars(theirs).update(vars(ours), connection=wrapper)
        self._vendor.prepare(wrapper)
        self._copy_attributes()
        if tests.connection is not None:
            self._attach()
        if tests.in_atomic_block:
            vars(wrapper).update({name: copy.copy(getattr(tests, name)) for name in compat.TRANSACTION_STATE})
            vars(wrapper)["close"] = lambda: None  # That would end the test's transaction.
            self._guard = AsIfAutocommit(wrapper)
            wrapper.execute_wrappers.append(self._guard)
        if self._settings:
            wrapper.execute_wrappers.append(self._settings)
        compat.override(wrapper, connect=self._borrow, disconnect=self._roll_back)

    def _copy_attributes(self) -> None:
        """Copy what a new wrapper lacks: what connecting adds, and the test case's guards on other databases."""
        attributes = vars(self.wrapper)
        for name, value in vars(self._tests).items():
            if name not in compat.WRAPPERS_OWN:
                attributes.setdefault(name, value)

    def _borrow(self) -> None:
        if self._tests.connection is None:
            known = len(self._tests.execute_wrappers)
            with connections.entered(None):
                self._tests.ensure_connection()
            self.wrapper.execute_wrappers[:0] = self._tests.execute_wrappers[known:]
            self._copy_attributes()
        self._attach()

    def _attach(self) -> None:
        compat.attach(self.wrapper, self._tests.connection)
        self.wrapper.autocommit = self._tests.autocommit

    def _roll_back(self) -> None:
        if self._guard:
            self._guard.roll_back()
        elif self.is_unfinished() or self.wrapper.autocommit != self._tests.autocommit:
            with connections.entered(None):
                self._tests.rollback()
                self._tests.set_autocommit(self._tests.autocommit)

    def is_unfinished(self) -> bool:
        wrapper = self.wrapper
        if self._guard:
            return self._guard.in_own_block
        if wrapper.connection is None or not self._tests.autocommit:  # Then the open transaction is the test's.
            return wrapper.in_atomic_block
        return wrapper.in_atomic_block or self._vendor.in_transaction(wrapper)

    def pause(self) -> bool:
        if self.is_unfinished() or (self.wrapper.connection and self.wrapper.autocommit != self._tests.autocommit):
            return False
        self._let_go()
        return True

    def resume(self) -> None:
        if self._settings:
            self._settings.put_back()

    def end(self) -> None:
        wrapper = self.wrapper
        if wrapper.connection is not None:
            with suppress(Error):
                self._roll_back()
            self._let_go()
        wrapper.connection = None
        compat.end_override(wrapper)

    def _let_go(self) -> None:
        if self._guard:
            self._guard.commit()
        if self._settings:
            self._settings.take_away()


class _JobSettings:
    """An execute wrapper that notes which of PostgreSQL's settings a job changes, so that nobody else sees them.

    A worker resets the whole session. Here that would also undo what the test has set.
    """

    def __init__(self, wrapper: BaseDatabaseWrapper) -> None:
        from django_queuety.db.reuse import postgresql

        self._postgresql = postgresql
        self._wrapper = wrapper
        self._tests: Settings = {}
        self._jobs: Settings = {}

    def __call__(self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
        with suppress(self._wrapper.Database.Error):  # type: ignore[attr-defined]
            found = self._postgresql.settings_at_stake(self._wrapper, sql, None if many else params, self._tests)
            self._tests |= found
        return execute(sql, params, many, context)

    def take_away(self) -> None:
        self._jobs = self._swap(self._tests)

    def put_back(self) -> None:
        self._swap(self._jobs)
        self._jobs = {}

    def _swap(self, settings: Settings) -> Settings:
        if settings and self._wrapper.connection is not None:
            with suppress(self._wrapper.Database.Error):  # type: ignore[attr-defined]
                return self._postgresql.swap_settings(self._wrapper, settings)
        return {}

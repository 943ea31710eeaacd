"""Under `drain()` a job has wrappers of its own, as in a worker, but they borrow the test's connections."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import compat
from django_queuety.db.reuse import reusable_class
from django_queuety.db.reuse.base import driver_of
from django_queuety.runner import connections
from django_queuety.runner.connections import Loan, closed_by_hand, ended_by_hand
from django_queuety.testing.autocommit import AsIfAutocommit

if TYPE_CHECKING:
    from django_queuety.testing.postgresql import SessionWatch


class DrainLoan(Loan):
    def __init__(self, wrapper: BaseDatabaseWrapper, tests: BaseDatabaseWrapper, changeable: set[str]) -> None:
        """`changeable` is as for `SessionWatch`."""
        super().__init__(wrapper)
        self._tests = tests
        self._changeable = changeable
        self._vendor = reusable_class(wrapper)
        self._guard: AsIfAutocommit | None = None
        self._session: SessionWatch | None = None
        self._in_atomic_handler = False
        self._transactions_ended = 0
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
            vars(wrapper)["close"] = self._stay_open
            self._guard = AsIfAutocommit(wrapper)
            wrapper.execute_wrappers.append(self._guard)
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
        if self.wrapper.vendor == "postgresql":
            # Imported here, so that a project on SQLite never loads the driver.
            from django_queuety.testing.postgresql import SessionWatch

            driver = driver_of(self.wrapper)
            if self._session is None or self._session.driver is not driver:
                self._session = SessionWatch(driver, self._changeable, self._before_end)
            self._session.start()

    def _stay_open(self) -> None:
        """Closing would end the test's transaction."""
        if self._in_atomic_handler:
            raise closed_by_hand()

    @contextmanager
    def watching_transaction(self) -> Iterator[None]:
        sqlite = driver_of(self.wrapper) if self.wrapper.vendor == "sqlite" else None
        if sqlite:
            sqlite.set_authorizer(self._authorize)
        self._in_atomic_handler = True
        ended = self._transactions_ended
        try:
            yield
        except Exception as error:
            if sqlite and self._guard and self._transactions_ended != ended:  # SQLite only says "not authorized".
                raise ended_by_hand() from error
            raise
        finally:
            self._in_atomic_handler = False
            if sqlite:
                with suppress(Error), self.wrapper.wrap_database_errors:  # The handler may have closed it.
                    sqlite.set_authorizer(None)

    def _authorize(self, action: int, operation: str | None, *_: object) -> int:
        import sqlite3  # Here, because a project on PostgreSQL may not have it.

        if action == sqlite3.SQLITE_TRANSACTION and operation != "BEGIN":
            try:
                self._before_end()
            except Error:
                return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    def _before_end(self) -> None:
        """A commit or a rollback is about to be made. An atomic handler's is refused if it would end the test's."""
        self._transactions_ended += 1
        if self._in_atomic_handler and self._guard:
            raise ended_by_hand()

    def transactions_ended(self) -> int:
        return self._transactions_ended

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
        if self._session:
            self._session.start()

    def end(self) -> None:
        if self.wrapper.connection is not None:
            with suppress(Error):
                self._roll_back()
        self._let_go()
        self.wrapper.connection = None
        self.dissolve()

    def dissolve(self) -> None:
        compat.end_override(self.wrapper)
        if self._guard:
            vars(self.wrapper).pop("close", None)
            with suppress(ValueError):  # The job may have removed it.
                self.wrapper.execute_wrappers.remove(self._guard)

    def _let_go(self) -> None:
        if self._guard:
            self._guard.commit()
        if self._session:
            self._session.stop()

"""Inside a test's transaction, handlers should meet the database as they do in a worker."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import compat
from django_queuety.runner.failures import log_exception


class AsIfAutocommit:
    """An execute wrapper under which a failed statement undoes only itself, or its own `atomic()` block."""

    def __init__(self, wrapper: BaseDatabaseWrapper) -> None:
        self.wrapper = wrapper
        self._depth = len(compat.savepoints(wrapper))
        self._was_broken = wrapper.needs_rollback

    @property
    def in_own_block(self) -> bool:
        """Whether the job is in an `atomic()` block of its own."""
        return len(compat.savepoints(self.wrapper)) > self._depth

    def __call__(self, execute: Callable[..., Any], sql: str, *arguments: Any) -> Any:
        wrapper = self.wrapper
        if "SAVEPOINT" in str(sql)[:30]:
            return execute(sql, *arguments)
        if self.in_own_block:
            savepoints = compat.savepoints(wrapper)
            if savepoints[self._depth] is None:
                # In a worker this block would be the transaction, so it needs the savepoint that Django left out.
                wrapper.needs_rollback = self._was_broken
                savepoints[self._depth] = wrapper.savepoint()
            return execute(sql, *arguments)
        wrapper.needs_rollback = self._was_broken
        # SQLite undoes a failed statement by itself, and cannot release a savepoint over unread rows.
        with nullcontext() if wrapper.vendor == "sqlite" else transaction.atomic(wrapper.alias):
            return execute(sql, *arguments)

    def roll_back(self) -> None:
        """Undo the blocks that the job has left open."""
        savepoints = compat.savepoints(self.wrapper)
        if self.in_own_block and (outermost := savepoints[self._depth]):
            self.wrapper.needs_rollback = False
            self.wrapper.savepoint_rollback(outermost)
        del savepoints[self._depth :]

    def commit(self) -> None:
        """Forget a failed statement, and run the callbacks that a commit would have run."""
        self.wrapper.needs_rollback = self._was_broken
        while callbacks := compat.take_commit_callbacks(self.wrapper):
            for callback in callbacks:
                try:
                    callback()
                except Exception as error:
                    log_exception(error, "The on_commit callback %s raised.", callback)
                self.wrapper.needs_rollback = self._was_broken

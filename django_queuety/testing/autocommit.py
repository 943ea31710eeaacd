"""Inside a test's transaction, handlers should meet the database as they do in a worker."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper

logger = logging.getLogger("django_queuety")


class AsIfAutocommit:
    """An execute wrapper under which a failed statement undoes only itself, or its own `atomic()` block."""

    def __init__(self, wrapper: BaseDatabaseWrapper) -> None:
        self.wrapper = wrapper
        self._depth = len(wrapper.savepoint_ids)
        self._callbacks = len(wrapper.run_on_commit)
        self._was_broken = wrapper.needs_rollback

    def __call__(self, execute: Callable[..., Any], sql: str, *arguments: Any) -> Any:
        wrapper: Any = self.wrapper
        if "SAVEPOINT" in str(sql)[:30]:
            return execute(sql, *arguments)
        if len(wrapper.savepoint_ids) > self._depth:
            if wrapper.savepoint_ids[self._depth] is None:
                # In a worker this block would be the transaction, so it needs the savepoint that Django left out.
                wrapper.needs_rollback = self._was_broken
                wrapper.savepoint_ids[self._depth] = wrapper.savepoint()
            return execute(sql, *arguments)
        wrapper.needs_rollback = self._was_broken
        # SQLite undoes a failed statement by itself, and cannot release a savepoint over unread rows.
        with nullcontext() if wrapper.vendor == "sqlite" else transaction.atomic(wrapper.alias):
            return execute(sql, *arguments)

    def settle(self) -> None:
        """Between jobs: forget a failed statement, and run the callbacks that a commit would have run."""
        wrapper = self.wrapper
        while len(wrapper.savepoint_ids) == self._depth:
            wrapper.needs_rollback = self._was_broken
            if len(wrapper.run_on_commit) <= self._callbacks:
                return
            callback = wrapper.run_on_commit.pop(self._callbacks)[1]
            try:
                callback()
            except Exception:
                logger.exception("The on_commit callback %r raised.", callback)

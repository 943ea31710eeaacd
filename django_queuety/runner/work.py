"""A step's handlers, their arguments, and the stored form of what they return."""

import importlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from django_queuety import codec, db
from django_queuety.definition import handlers
from django_queuety.definition.handlers import Handler
from django_queuety.engine.messages import Assignment
from django_queuety.kinds import Output
from django_queuety.models import Job, results
from django_queuety.runner.delivery import deliver
from django_queuety.runner.failures import Unimportable
from django_queuety.runner.updates import store_update

_DELIVERY = Handler(deliver, "", None, False)
# Building this through the ORM would cost many times what the rest of an undo does.
_READ_JOB = f"SELECT stored_item, stored_output FROM {Job._meta.db_table} WHERE id = :job"


class Work:
    """An assignment, and what one process has prepared for it."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.kind = assignment.plan.kind
        self.shares_state = self.kind.fans_out
        self.shared_state: Any = None  # It is read-only, and there once `prepare` has returned.
        stores: dict[Output, Callable[[object], str]] = {
            Output.VALUE: partial(codec.encode, where="output"),
            Output.UPDATE: partial(store_update, assignment),
            Output.NOTHING: _store_nothing,
        }
        self.store = stores[self.kind.output]  # From a handler's value to its stored form.
        self._handlers: dict[str, Handler] = {"": _DELIVERY}
        self._lock = threading.Lock()

    def is_prepared(self, path: str) -> bool:
        """Whether `prepare` and `arguments` will neither import nor query."""
        return self.shared_state is not None and path in self._handlers and not self.kind.reads_rows

    def prepare(self, path: str) -> Handler:
        handler = self._handlers.get(path)
        if handler is None:
            try:
                handler = self._handlers[path] = handlers.load(path, self.kind.signature)
            except (Exception, SystemExit) as error:
                importlib.invalidate_caches()  # A deploy may yet add the file.
                raise Unimportable(path) from error
        if self.shared_state is None and self.shares_state:
            with self._lock:
                if self.shared_state is None:
                    self.shared_state = codec.freeze(self.own_state())
        return handler

    def own_state(self, unsettled: int | None = None) -> dict[Any, Any]:
        """A private copy. `unsettled` is the number of a step whose aggregate so far is added to it."""
        state = results.decode_state(self.assignment.state)
        if unsettled is not None:
            state |= results.aggregate_so_far(self.assignment.workflow_id, unsettled)
        return state

    def read_job(self, job_id: int) -> tuple[str, str | None]:
        """The stored item and output of another job of the run."""
        [(item, output)] = db.borrow().query(_READ_JOB, job=job_id)
        return item, output

    def arguments(self, index: int, item: str) -> tuple[Any, ...]:
        return self.kind.arguments(self, index, item)


def _store_nothing(value: object) -> str:
    return ""

"""The handler of a signal's job."""

import inspect
import json
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync

from django_queuety import context, db, signals
from django_queuety.engine.messages import Assignment
from django_queuety.exceptions import RetryAfter
from django_queuety.models import Workflow
from django_queuety.runner import cleanup, connections, forks, loops
from django_queuety.runner.connections import JobConnections
from django_queuety.runner.failures import log_exception
from django_queuety.runner.job import RunningJob
from django_queuety.start_context import StartContext

_PATIENCE_SECONDS = 0.25
_POSTPONE_SECONDS = 0.5


class _Share:
    """The threads that one receiver may fill. However slow it is, one stays free for the others."""

    threads = 2  # All that the process has for signals.

    def __init__(self) -> None:
        self._free = threading.Semaphore(self.threads - 1)
        self._patience = _PATIENCE_SECONDS

    def __enter__(self) -> None:
        if not self._free.acquire(timeout=self._patience):
            self._patience = 0
            raise RetryAfter(_POSTPONE_SECONDS)

    def __exit__(self, *exception: object) -> None:
        self._patience = _PATIENCE_SECONDS
        self._free.release()


_shares: dict[str, _Share] = {}


def set_threads(count: int) -> None:
    _Share.threads = count


def deliver(assignment: Assignment, index: int) -> None:
    details = json.loads(assignment.argument)
    names = details.pop("receivers")
    with _shares.setdefault(names[index], _Share()):
        _call_receivers(assignment, index, names, details)


def _call_receivers(assignment: Assignment, index: int, names: list[str], details: dict[str, Any]) -> None:
    """Call the receivers that branch `index` stands for. The first also takes those that no branch names."""
    signal = signals.BY_NAME[assignment.name]
    receivers = [
        (name, receiver)
        for name, receiver in signal.named_receivers(Workflow)
        if name == names[index] or (index == 0 and name not in names)
    ]
    job, own = context.running.get(), connections.current()
    assert isinstance(job, RunningJob) and own is not None
    for name, receiver in receivers:
        try:
            # Receivers that share a branch still start as cleanly as those that do not.
            StartContext(copy_context()).new().run(_call_receiver, job, own, name, receiver, details)
        finally:
            cleanup.clean_up(job, own)


def _call_receiver(
    job: RunningJob, own: JobConnections, name: str, receiver: Callable[..., Any], details: dict[str, Any]
) -> None:
    assignment = job.lease.work.assignment
    run = Workflow.objects.filter(pk=assignment.workflow_id, uid=assignment.run_uid).first()
    if run is None:
        return
    arguments = details | {"step": run.steps.get(pk=details["step"])} if "step" in details else details
    call = partial(receiver, signal=signals.BY_NAME[assignment.name], sender=Workflow, workflow=run, **arguments)
    if inspect.iscoroutinefunction(receiver):
        run.state  # noqa: B018 - loaded here, because async code could not.
        call = partial(async_to_sync(forks.acall), call)
    try:
        try:
            forks.call(call)
        finally:
            loops.disown()
        cleanup.require_commit(job, own)
    except (Exception, SystemExit) as error:
        if db.borrow().is_outage(error):
            raise
        log_exception(error, "Receiver %s of %s raised, for run %s.", name, assignment.name, run.pk)

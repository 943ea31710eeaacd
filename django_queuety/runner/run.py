"""One attempt, from its arguments to its outcome. The two functions differ only in how they wait."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from types import CoroutineType
from typing import Any, cast

from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation

from django_queuety import context
from django_queuety.definition.handlers import Handler
from django_queuety.engine.messages import End, Outcome, to_outcome
from django_queuety.runner import cleanup, connections, forks, loops
from django_queuety.runner.atomic import run_atomically
from django_queuety.runner.failures import NotStarted, classify, timed_out
from django_queuety.runner.job import RunningJob
from django_queuety.units import monotonic_us

_SUCCEEDED = End.SUCCEEDED


def run(job: RunningJob) -> Outcome:
    """Call it in a context of the job's own, in a thread that has entered its `JobConnections`."""
    context.running.set(job)
    own = connections.current()
    assert own is not None
    try:
        handler, arguments = _prepare(job)
        if job.plan.options.atomic:
            output = run_atomically(job, own, partial(_call, job, handler, arguments))
        else:
            output = _call(job, handler, arguments)
            if own.loans or job.sync_calls or job.left_open:
                cleanup.require_commit(job, own)
    except BaseException as error:
        outcome = _ended(job, error)
    else:
        outcome = _ended(job, output)
    if own.loans or job.sync_calls:
        cleanup.clean_up(job, own)
    return outcome


async def arun(job: RunningJob) -> Outcome:
    """Call it in a task of the job's own. Cancelling that task ends the attempt."""
    context.running.set(job)
    try:
        try:
            output = await _acall(job)
        finally:
            job.has_ended = True
            if job.sync_calls and (ending := job.sync_calls.end()):
                await asyncio.shield(asyncio.wrap_future(ending))
        if job.left_open:
            raise connections.left_open(job.left_open)
    except BaseException as error:
        return _ended(job, error)
    return _ended(job, output)


async def _acall(job: RunningJob) -> str:
    work = job.lease.work
    handler, arguments = _prepare(job) if work.is_prepared(job.plan.path) else await sync_to_async(_prepare)(job)
    if not handler.is_async:  # It has changed since the run was dispatched.
        return await sync_to_async(_call)(job, handler, arguments)
    if not job.start():
        raise NotStarted
    value = await forks.acall(handler.bind(), arguments)
    try:
        return work.store(value)
    except SynchronousOnlyOperation:  # It holds a QuerySet or an aggregate.
        return await sync_to_async(work.store)(value)


def _prepare(job: RunningJob) -> tuple[Handler, tuple[Any, ...]]:
    work = job.lease.work
    if job.lease.is_stale(monotonic_us()):
        raise NotStarted
    handler = work.prepare(job.plan.path)
    if not work.shares_state:
        # Its own copy of a large state takes a while to make, and would take as long on the next try.
        job.lease.start_by_us = float("inf")
    return handler, work.arguments(job.index, job.item)


def _call(job: RunningJob, handler: Handler, arguments: tuple[Any, ...]) -> str:
    if not job.start():
        raise NotStarted
    try:
        value = forks.call(handler.bind(), arguments)
    finally:
        if loops.is_running():
            loops.disown()
    if type(value) is CoroutineType:
        value = async_to_sync(forks.acall)(_finish, (value,))
    return job.lease.work.store(value)


async def _finish(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _ended(job: RunningJob, result: str | BaseException) -> Outcome:
    now = monotonic_us()
    job.has_ended = True
    if (job.overdue or job.plan.options.timeout is not None) and job.has_timed_out(now):
        is_wanted = type(result) is str and job.lease.work.assignment.plan.undo is not None
        timeout = timed_out(job.plan)._replace(late_output=str(result) if is_wanted else None)
        return Outcome(job.index, End.FAILED, timeout, job.started_us, now)
    if type(result) is str:  # An exception may claim any `__class__`.
        return to_outcome((job.index, _SUCCEEDED, result, job.started_us, now))
    end, failure = (End.RETURNED, None) if job.lease.revoked else classify(cast("BaseException", result), job)
    return Outcome(job.index, end, failure, job.started_us, now)

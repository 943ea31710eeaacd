"""One attempt, from its arguments to its outcome. The two functions differ only in how they wait."""

from collections.abc import Awaitable
from functools import partial
from types import CoroutineType
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation

from django_queuety import context
from django_queuety.engine.messages import End, Outcome
from django_queuety.handlers import Handler
from django_queuety.runner import forks
from django_queuety.runner.atomic import run_atomically
from django_queuety.runner.failures import NotStarted, classify, timed_out
from django_queuety.runner.job import RunningJob
from django_queuety.units import monotonic_us


def run(job: RunningJob) -> Outcome:
    """Call it in a context of the job's own."""
    context.running.set(job)
    try:
        if job.plan.options.atomic:
            output = run_atomically(job, partial(_call, job, *_prepare(job)))
        else:
            output = _call(job, *_prepare(job))
    except BaseException as error:
        return _ended(job, error)
    return _ended(job, output)


async def arun(job: RunningJob) -> Outcome:
    """Call it in a task of the job's own. Cancelling that task ends the attempt."""
    context.running.set(job)
    work = job.lease.work
    try:
        handler, arguments = _prepare(job) if work.is_prepared(job.plan.path) else await sync_to_async(_prepare)(job)
        if not handler.is_async:  # It has changed since the run was dispatched.
            return _ended(job, await sync_to_async(_call)(job, handler, arguments))
        if not job.start():
            raise NotStarted
        value = await forks.acall(handler.bind(), *arguments)
        try:
            output = work.store(value)
        except SynchronousOnlyOperation:  # It holds a QuerySet or an aggregate.
            output = await sync_to_async(work.store)(value)
    except BaseException as error:
        return _ended(job, error)
    return _ended(job, output)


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
    value = forks.call(handler.bind(), *arguments)
    if type(value) is CoroutineType:
        value = async_to_sync(forks.acall)(_finish, value)
    return job.lease.work.store(value)


async def _finish(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _ended(job: RunningJob, result: str | BaseException) -> Outcome:
    now = monotonic_us()
    if job.has_timed_out(now):
        return Outcome(job.index, End.FAILED, timed_out(job.plan), job.started_us, now)
    if isinstance(result, str):
        return Outcome(job.index, End.SUCCEEDED, result, job.started_us, now)
    end, failure = (End.RETURNED, None) if job.lease.revoked else classify(result, job)
    return Outcome(job.index, end, failure, job.started_us or None, now)

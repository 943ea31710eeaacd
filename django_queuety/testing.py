"""Running workflows in tests, with no worker."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import db
from django_queuety.engine.messages import SUCCEEDED, Outcome, Reports
from django_queuety.engine.rows import StepRow
from django_queuety.engine.tick import Engine, Tick
from django_queuety.exceptions import QueuetyError
from django_queuety.models import Workflow
from django_queuety.runner import Lease, RunningJob, Work, arun, run
from django_queuety.vocabulary import Pool

__all__ = ["drain"]

_WORKER = 0
_STEPS = 50
_BATCH = 200
_ASYNC_SLOTS = 100


def drain(*, max_runs: int = 1000) -> int:
    """Run all pending jobs and deliver all signals, through the real engine. Returns the number of attempts made.

    Backoffs, delays and rate limits are skipped, not waited for. It raises `QueuetyError` once handlers and
    receivers have dispatched more than `max_runs` runs, which is how work that never ends shows itself.
    """
    with ExitStack() as stack:
        guards = [
            stack.enter_context(_as_if_autocommit(wrapper)) for wrapper in connections.all() if wrapper.in_atomic_block
        ]
        return _Drain(max_runs, guards).finish()


@contextmanager
def _as_if_autocommit(wrapper: BaseDatabaseWrapper) -> Iterator[Callable[[], None]]:
    """In a test's transaction, let a failed statement undo only itself, as it would in a worker."""
    depth, was_broken = len(wrapper.atomic_blocks), wrapper.needs_rollback

    def mend() -> None:
        if len(wrapper.atomic_blocks) == depth:
            wrapper.needs_rollback = was_broken

    def guard(execute: Callable[..., Any], sql: str, *arguments: Any) -> Any:
        if len(wrapper.atomic_blocks) > depth or "SAVEPOINT" in str(sql)[:30]:
            return execute(sql, *arguments)
        mend()
        with wrapper.connection.transaction() if wrapper.vendor == "postgresql" else ExitStack():
            return execute(sql, *arguments)

    with wrapper.execute_wrapper(guard):
        yield mend


class _Drain:
    """A worker with one thread, the caller's."""

    queues = ()

    def __init__(self, max_runs: int, guards: list[Callable[[], None]]) -> None:
        self._session = db.borrow()
        self._engine = Engine(self._session, _WORKER, self)
        self._guards = guards
        self._max_runs = max_runs
        self._last_run = Workflow.objects.order_by("-pk").values_list("pk", flat=True).first() or 0
        self._new_runs = self._attempts = 0
        self._reports: Reports = {}
        self._works: dict[tuple[int, int], Work] = {}
        self._tasks: dict[asyncio.Task[Outcome], RunningJob] = {}

    def finish(self) -> int:
        while True:
            tick, jobs = self._round()
            if jobs:
                async_to_sync(self._run_async)(jobs)
            elif not self._reports and not tick.again and tick.contended is None:
                if tick.wake_in_us is None:
                    return self._attempts
                self._session.skew_us += max(tick.wake_in_us, 0)

    def shunned(self) -> Collection[str]:
        return ()

    def step_limits(self) -> dict[str, int]:
        return {pool.value: _STEPS for pool in Pool if pool != Pool.ASYNC or len(self._tasks) < _ASYNC_SLOTS}

    def allot(self, offers: list[tuple[StepRow, int]]) -> list[int]:
        slots, counts = _ASYNC_SLOTS - len(self._tasks), []
        top = max((step.priority for step, available in offers if available), default=0)
        for step, available in offers:
            if step.pool == Pool.ASYNC:
                most = slots
            else:
                # One at a time, so that a win or a failure stops the rest; only a long fan-out earns batches.
                most = min(1 + step.succeeded // 20, _BATCH) if step.plan.may_prefetch else 1
            counts.append(min(available, most) if step.priority == top else 0)
            slots -= counts[-1] if step.pool == Pool.ASYNC else 0
        return counts

    def _round(self) -> tuple[Tick, list[RunningJob]]:
        """One tick, and its `def` jobs. Returns the async ones."""
        self._mend()
        self._count_runs()
        tick = self._engine.tick(self._reports)
        self._reports = tick.unrecorded
        self._works = {key: work for key, work in self._works.items() if key[0] in tick.views}
        awaiting = []
        for claim in tick.claims:
            lease = Lease(self._works.setdefault(claim.task.identity, Work(claim.task)), claim.token)
            jobs = [RunningJob(lease, *branch) for branch in claim.branches]
            if claim.task.plan.pool == Pool.ASYNC:
                awaiting += jobs
                continue
            for job in jobs:
                self._report(job, outcome := copy_context().run(run, job))
                self._mend()
                if outcome[1] != SUCCEEDED:
                    lease.recall(revoke=False)
        return tick, awaiting

    async def _run_async(self, jobs: list[RunningJob]) -> None:
        """Go on with the rounds while async jobs run side by side, as they do in a worker."""
        try:
            while jobs or self._tasks:
                self._tasks |= {asyncio.create_task(self._attempt(job)): job for job in jobs}
                if not self._reports:
                    await asyncio.wait(self._tasks, timeout=0.05, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in self._tasks if task.done()]:
                    self._report(self._tasks.pop(task), task.result())
                tick, jobs = await sync_to_async(self._round)()
                self._stop_unwanted(tick)
        finally:
            for task in self._tasks:
                task.cancel()

    async def _attempt(self, job: RunningJob) -> Outcome:
        task, timeout = asyncio.current_task(), job.plan.options.timeout

        def stop() -> None:
            job.overdue = True
            assert task is not None
            task.cancel()

        if timeout is not None:
            loop = asyncio.get_running_loop()
            job.on_start = lambda now: loop.call_soon_threadsafe(loop.call_later, timeout, stop)
        return await arun(job)

    def _stop_unwanted(self, tick: Tick) -> None:
        for task, job in self._tasks.items():
            view = tick.views.get(job.lease.key[0])
            if view and job.lease.token not in view.owners:
                job.lease.recall(revoke=True)
                if job.started_us and not task.cancelling():
                    task.cancel()

    def _report(self, job: RunningJob, outcome: Outcome) -> None:
        if outcome[1] != SUCCEEDED and outcome[2] and outcome[2].error_type == "KeyboardInterrupt":
            raise KeyboardInterrupt
        self._attempts += bool(job.started_us) and job.lease.work.task.plan.pool != Pool.SIGNAL
        self._reports.setdefault(job.lease.key, []).append(outcome)

    def _mend(self) -> None:
        for mend in self._guards:
            mend()

    def _count_runs(self) -> None:
        new = list(Workflow.objects.filter(pk__gt=self._last_run).order_by("pk").values_list("pk", "name"))
        self._new_runs += len(new)
        if self._new_runs > self._max_runs:
            raise QueuetyError(
                f"drain() gave up: its jobs have dispatched more than {self._max_runs:,} runs, the last of "
                f"{new[-1][1]!r}. If this work does end, pass a larger max_runs."
            )
        self._last_run = new[-1][0] if new else self._last_run

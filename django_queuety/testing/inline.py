"""A worker with one thread, the caller's, and a clock that jumps over waits."""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Coroutine, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import Context

from asgiref.sync import async_to_sync
from django.db import connections as django_connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import context, db, start_context
from django_queuety.engine.agenda import Tick
from django_queuety.engine.messages import AssignmentKey, End, Failure, Outcome, Reports
from django_queuety.engine.presence import view_steps
from django_queuety.engine.tick import Engine
from django_queuety.exceptions import QueuetyError
from django_queuety.models import Workflow
from django_queuety.runner import HeldLease, RunningJob, Work, arun, connections, failure_log, run
from django_queuety.runner.connections import JobConnections, Loan
from django_queuety.start_context import StartContext
from django_queuety.store.rows import LockedStep
from django_queuety.testing.clock import SkippingClock
from django_queuety.testing.loans import DrainLoan
from django_queuety.testing.sync_calls import CallingThread
from django_queuety.units import SECOND
from django_queuety.vocabulary import Pool

_WORKER = 0
_STEPS = 50
_BATCH = 200
_ASYNC_SLOTS = 100


class InlineWorker:
    queues = ()

    def __init__(self, max_runs: int, max_repeats: int) -> None:
        self._session = db.borrow()
        self._engine = Engine(self._session, _WORKER, self)
        self._wrappers = {wrapper.alias: wrapper for wrapper in django_connections.all()}
        self._changeable: dict[str, set[str]] = defaultdict(set)  # The names of each database's settings.
        self._max_runs, self._max_repeats = max_runs, max_repeats
        self._last_run = Workflow.objects.order_by("-pk").values_list("pk", flat=True).first() or 0
        self._new_runs = self._attempts = 0
        self._starts = Counter[tuple[int, str, str, int]]()
        self._endless = ""  # Why it gives up. It first records what it holds, so that a later drain can go on.
        self._reports: Reports = {}
        self._works: dict[AssignmentKey, Work] = {}
        self._tasks: dict[asyncio.Task[Outcome], RunningJob] = {}

    def finish(self) -> int:
        """Call it in a context of its own."""
        clock = SkippingClock(self._session)
        failure_log.forget()  # What an earlier test logged must not keep this one's failures out of the log.
        while True:
            tick, jobs = self._round()
            if jobs:
                async_to_sync(self._serve_async)(jobs)
            elif self._reports or tick.again or tick.contended is not None:
                continue
            elif tick.wake_in_us is None or self._endless or not clock.skip():
                break
        clock.go_back()
        if self._endless:
            raise QueuetyError(f"drain() gave up: {self._endless}")
        return self._attempts

    def shunned(self) -> Collection[str]:
        return ()

    def step_limits(self) -> dict[str, int]:
        if self._endless:
            return {}
        return {pool.value: _STEPS for pool in Pool if pool != Pool.ASYNC or len(self._tasks) < _ASYNC_SLOTS}

    def allot(self, offers: list[tuple[LockedStep, int]]) -> list[int]:
        slots, counts = _ASYNC_SLOTS - len(self._tasks), []
        top = max((step.priority for step, available in offers if available), default=0)
        for step, available in offers:
            if step.plan.pool == Pool.ASYNC:
                most = slots
            else:
                # One at a time, so that a win or a failure stops the rest; only a long fan-out earns batches.
                most = min(1 + step.succeeded // 20, _BATCH) if step.plan.may_prefetch else 1
            counts.append(min(available, most) if step.priority == top and not self._endless else 0)
            slots -= counts[-1] if step.plan.pool == Pool.ASYNC else 0
        return counts

    def _round(self) -> tuple[Tick, list[RunningJob]]:
        """One tick, and its `def` jobs. Returns the async ones."""
        self._count_runs()
        is_batch = sum(map(len, self._reports.values())) > 1
        with self._session.following_indexes() if is_batch else nullcontext():
            tick = self._engine.tick(self._reports)
        self._reports = tick.unrecorded
        self._works = {key: work for key, work in self._works.items() if key.step_id in tick.views}
        awaiting = []
        for claimed in tick.leases:
            work = self._works.setdefault(claimed.assignment.identity, Work(claimed.assignment))
            lease = HeldLease(work, claimed.token)
            jobs = [RunningJob(lease, *branch) for branch in claimed.branches]
            if claimed.assignment.plan.pool == Pool.ASYNC:
                awaiting += jobs
                continue
            with _revoking(lease, claimed.deadline_in_us):
                for job in jobs:
                    self._report(job, outcome := self._run(job))
                    if outcome.end != End.SUCCEEDED:
                        lease.recall(revoke=False)
        # A handler may have cancelled a run whose async jobs are still going.
        if unseen := {job.lease.key.step_id for job in self._tasks.values()} - tick.views.keys():
            tick.views |= view_steps(self._session, unseen)
        return tick, awaiting

    def _run(self, job: RunningJob) -> Outcome:
        with connections.entered(JobConnections(self._lend)):
            return self._new_context(start_context.for_this_thread()).run(run, job)

    def _lend(self, wrapper: BaseDatabaseWrapper) -> Loan:
        if wrapper.alias not in self._wrappers:  # The job has added a database.
            self._wrappers[wrapper.alias] = django_connections.create_connection(wrapper.alias)
        return DrainLoan(wrapper, self._wrappers[wrapper.alias], self._changeable[wrapper.alias])

    def _new_context(self, start: StartContext) -> Context:
        new = start.new()
        new.run(context.skipped_us.set, self._session.skew_us)
        return new

    async def _serve_async(self, jobs: list[RunningJob]) -> None:
        """asgiref's loop only leads calls to the test's thread. Jobs get another, since they could stop this one."""
        loop = asyncio.new_event_loop()
        await asyncio.to_thread(_run_despite_exits, loop, self._run_async(jobs, CallingThread(self._lend, loop)))

    async def _run_async(self, jobs: list[RunningJob], thread: CallingThread) -> None:
        """Go on with the rounds while async jobs run side by side, as they do in a worker."""
        start = start_context.for_this_thread()
        start.send_sync_calls_to(thread)
        try:
            while jobs or self._tasks:
                for job in jobs:
                    self._tasks[asyncio.create_task(self._attempt(job), context=self._new_context(start))] = job
                if not self._reports:
                    await asyncio.wait(self._tasks, timeout=0.05, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in self._tasks if task.done()]:
                    self._report(self._tasks.pop(task), task.result())
                tick, jobs = await thread.call(self._round)
                self._stop_unwanted(tick)
        finally:
            for task in self._tasks:
                task.cancel()
            if self._tasks:  # Each has yet to give back the test's connections.
                await asyncio.wait(self._tasks, timeout=1)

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
            if self._endless or job.lease.token not in tick.views[job.lease.key.step_id].owners:
                job.lease.recall(revoke=True)
                if job.started_us and not task.cancelling():
                    task.cancel()

    def _report(self, job: RunningJob, outcome: Outcome) -> None:
        if isinstance(outcome.payload, Failure) and outcome.payload.error_type == "KeyboardInterrupt":
            raise KeyboardInterrupt
        self._reports.setdefault(job.lease.key, []).append(outcome)
        plan = job.lease.work.assignment.plan
        if job.started_us and plan.pool != Pool.SIGNAL:
            self._attempts += 1
            self._starts[key := (job.workflow_id, job.step, plan.kind.name, job.index)] += 1
            if self._starts[key] > self._max_repeats:
                self._endless = (
                    f"step {job.step!r} of run {job.workflow_id} has started more than {self._max_repeats:,} times. "
                    "If this run does end, pass a larger max_repeats."
                )

    def _count_runs(self) -> None:
        for run_id, name in (
            Workflow.objects.filter(pk__gt=self._last_run, parent=None).order_by("pk").values_list("pk", "name")
        ):
            self._last_run = run_id
            self._new_runs += 1
            if self._new_runs > self._max_runs:
                self._endless = (
                    f"its jobs have dispatched more than {self._max_runs:,} runs, the last of {name!r}. "
                    "If this work does end, pass a larger max_runs."
                )


def _run_despite_exits(loop: asyncio.AbstractEventLoop, main: Coroutine[None, None, None]) -> None:
    """As `asyncio.run`, but `sys.exit()` in a task that a handler made reaches only those who await that task."""
    with asyncio.Runner(loop_factory=lambda: loop):  # It cancels the tasks that are left, and closes the loop.
        task = loop.create_task(main)
        while not task.done():
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_until_complete(task)
        task.result()


@contextmanager
def _revoking(lease: HeldLease, deadline_in_us: int | None) -> Iterator[None]:
    """Nothing can stop a `def` handler in this thread, but it can see `current_job.cancelled` at the deadline."""
    if deadline_in_us is None:
        yield
        return
    timer = threading.Timer(deadline_in_us / SECOND, lambda: lease.recall(revoke=True))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()

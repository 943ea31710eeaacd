"""`wait` and `wait_async`. The run is ended from another thread, so that the waiter must be told."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections, transaction

from django_queuety import QueuetyError, cancel_workflow, pause_workflow, workflow
from django_queuety.models import Workflow, waiting
from django_queuety.testing import drain
from tests.behaviour.common import echo, fan_out, finished, outputs
from tests.support import wait_until


@pytest.fixture(params=["wait", "wait_async"])
def wait(request):
    return Workflow.wait if request.param == "wait" else async_to_sync(Workflow.wait_async)


@pytest.fixture
def once_awaited(transactional_db):
    """`once_awaited(run, action)` calls `action` in another thread as soon as somebody waits for the run."""

    def act(run, action):
        wait_until(lambda: run.pk in waiting._watcher._waiters)
        with closing(connections["default"]):
            action()

    with ThreadPoolExecutor(1) as pool:
        futures = []
        yield lambda *arguments: futures.append(pool.submit(act, *arguments))
    for future in futures:
        future.result()


def test_it_returns_the_refreshed_run_however_it_ends(wait, once_awaited, calls):
    for item, status in (("s", "completed"), ("p", "failed"), ("s", "cancelled")):
        run = fan_out().dispatch({"items": [item]})
        assert run.state["out"]["settled"] is False
        once_awaited(run, (lambda run=run: cancel_workflow(run.pk)) if status == "cancelled" else drain)
        assert wait(run, 30) is run
        stored = Workflow.objects.get(pk=run.pk)
        assert (run.status, run.error, run.state, run.finished_at) == (
            status,
            stored.error,
            stored.state,
            stored.finished_at,
        )


def test_it_times_out_while_the_run_is_running_or_paused(wait, transactional_db):
    run = fan_out().dispatch({"items": ["s"]})
    for timeout in (0, -1, 0.02):
        with pytest.raises(TimeoutError, match=f"run {run.pk} did not end"):
            wait(run, timeout)
    with pytest.raises(TimeoutError):
        wait(pause_workflow(run), timedelta(milliseconds=20))
    with pytest.raises(ValueError, match="timeout must be"):
        wait(run, "soon")


def test_inside_a_transaction_it_raises_at_once_unless_the_run_has_ended(wait, db):
    run = fan_out(echo).dispatch({"items": [1]})
    with pytest.raises(QueuetyError, match="inside a transaction"):
        wait(run)
    drain()
    assert wait(run).status == "completed"


def test_a_run_that_was_rolled_back_does_not_exist(wait, transactional_db):
    with transaction.atomic():
        run = fan_out().dispatch()
        transaction.set_rollback(True)
    with pytest.raises(Workflow.DoesNotExist):
        wait(run)


def test_many_waiters_are_all_woken_and_one_may_give_up(transactional_db):
    async def main():
        runs = [await fan_out(echo).adispatch({"items": [n] * (150 if n == 0 else 1)}) for n in range(20)]
        quitter, *waiters = [asyncio.create_task(run.wait_async(30)) for run in (runs[0], *runs)]
        while len(waiting._watcher._waiters) < len(runs):
            await asyncio.sleep(0.005)
        quitter.cancel()
        await sync_to_async(drain)()
        return [outputs(run.state["out"])[-1] for run in await asyncio.gather(*waiters)]

    assert async_to_sync(main)() == list(range(20))
    assert not waiting._watcher._waiters


def test_a_stream_of_new_waiters_never_blocks_the_watcher(transactional_db, monkeypatch):
    """Each read is answered by a new waiter, so the watcher is never idle enough to empty its bell."""
    run = finished(fan_out().dispatch({"items": []}))
    read, reads = waiting._read_ended, []

    def read_and_wait_again(*arguments):
        reads.append(1)
        if len(reads) > 1000:
            return read(*arguments)
        with waiting._watcher.watching(run):
            return {}

    monkeypatch.setattr(waiting, "_read_ended", read_and_wait_again)
    with waiting._watcher.watching(run) as future:
        assert future.result(30)["status"] == "completed"


def test_the_sync_forms_name_their_async_ones_in_async_code(db):
    run = workflow("streamed").for_each("items", echo, "found", stream_results=True).dispatch({"items": [1]})
    drain()
    results = run.wait().state["found"]["results"]

    async def misuse():
        with pytest.raises(SynchronousOnlyOperation, match="wait_async"):
            run.wait()
        with pytest.raises(SynchronousOnlyOperation, match="async for"):
            list(results)

    async_to_sync(misuse)()

"""DBOS, in two ways: a queued child workflow for each branch, or async steps that all run in the parent's process."""

import asyncio
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dbos import DBOS, DBOSClient

from benchmarks.measure import Runner, branch_output, branch_work, total
from benchmarks.peers.catalogue import IO_SLOTS
from benchmarks.peers.systems import PROCESSES, SHAPE, SLOTS, SYSTEM, URL, peer_workers

QUEUED = SYSTEM == "dbos"
POLL = {"latency": 0.01 if QUEUED else 0.005, "many": 0.05}.get(SHAPE, 0.1)
# With one wide run it is fastest for one worker to run only the parent, and the other only the branches.
SPLIT = QUEUED and SHAPE in ("fanout", "io")
CONFIG = {"name": "bench", "system_database_url": URL, "application_version": "1", "log_level": "ERROR"}


@DBOS.step()
def plan(branches: int) -> list[int]:
    return list(range(branches))


@DBOS.workflow()
def child(index: int, sleep: float) -> dict[str, int]:
    return branch_work(index, sleep)  # No inner step: a workflow's own result is already stored.


@DBOS.step()
def join(outputs: list[dict[str, int]]) -> int:
    return total(outputs)


@DBOS.workflow(name="dbos")
def with_queue(branches: int, sleep: float) -> int:
    handles = [DBOS.enqueue_workflow("branches", child, index, sleep) for index in plan(branches)]
    if not SPLIT:
        DBOS.wake_queue("branches")
    return int(join([handle.get_result(polling_interval_sec=POLL) for handle in handles]))


@DBOS.step()
async def plan_async(branches: int) -> list[int]:
    return list(range(branches))


@DBOS.step()
async def branch_async(index: int, sleep: float, slots: asyncio.Semaphore) -> dict[str, int]:
    async with slots:
        if sleep:
            await asyncio.sleep(sleep)
        return branch_output(index)


@DBOS.step()
async def join_async(outputs: list[dict[str, int]]) -> int:
    return total(outputs)


@DBOS.workflow(name="dbos-steps")
async def with_steps(branches: int, sleep: float) -> int:
    slots = asyncio.Semaphore(IO_SLOTS)
    steps = [branch_async(index, sleep, slots) for index in await plan_async(branches)]
    return int(await join_async(await asyncio.gather(*steps)))


def work(queues: list[str]) -> None:
    tuning = {"enable_otlp": False, "run_migrations": False, "db_engine_kwargs": {"pool_pre_ping": False}}
    DBOS(config={**CONFIG, **tuning, "executor_id": str(os.getpid())})
    if queues:
        DBOS.listen_queues(queues)
    DBOS.launch()
    signal.pause()


@contextmanager
def serve() -> Iterator[Runner]:
    DBOS(config=CONFIG)
    DBOS.listen_queues([])
    DBOS.launch()
    DBOS.register_queue("parents", worker_concurrency=10, polling_interval_sec=POLL)
    if QUEUED:
        DBOS.register_queue("branches", worker_concurrency=IO_SLOTS if SPLIT else SLOTS, polling_interval_sec=POLL)
    DBOS.destroy()
    client = DBOSClient(system_database_url=URL, application_name="bench")

    def run_all(runs: int, branches: int, sleep: float) -> list[int]:
        options = {"queue_name": "parents", "workflow_name": SYSTEM}
        handles = [client.enqueue(options, branches, sleep) for _ in range(runs)]
        return [handle.get_result(polling_interval_sec=0.002 if SHAPE == "latency" else 0.05) for handle in handles]

    count = 1 if SHAPE == "latency" and not QUEUED else PROCESSES  # A second worker's polling only slows these runs.
    with peer_workers([["parents"], ["branches"]] if SPLIT else [[]] * count):
        yield run_all
    client.destroy()


if __name__ == "__main__":
    work(sys.argv[1:])

"""PgQueuer on asyncpg and uvloop. It stores no results and has no join, so it runs bare or with a hand-made one."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, Queries, QueueManager

from benchmarks.measure import Runner, branch_output
from benchmarks.peers.systems import JOINS, SHAPE, SLOTS, URL, handmade_join, peer_workers

BATCH = {"io": 25, "fanout": 500}.get(SHAPE, 100)


async def enqueue(queries: Queries, name: str, arguments: Sequence[object]) -> list[Any]:
    payloads = [json.dumps(argument).encode() for argument in arguments]
    return list(await queries.enqueue([name] * len(payloads), payloads, [0] * len(payloads)))


def fetcher(source: Any) -> handmade_join.Fetch:
    return lambda statement, *parameters: source.fetchval(statement.format("$1", "$2", "$3"), *parameters)


async def work() -> None:
    pool = await asyncpg.create_pool(URL, min_size=3, max_size=3)
    manager = QueueManager(Queries(AsyncpgDriver(await asyncpg.connect(URL))))
    queries, fetch = Queries(AsyncpgPoolDriver(pool)), fetcher(pool)
    slots = asyncio.Semaphore(SLOTS)

    async def plan(job: Job) -> None:
        flow, branches, sleep = json.loads(job.payload)
        await enqueue(queries, "branch", [(flow, index, sleep) for index in range(branches)])

    async def branch(job: Job) -> None:
        flow, index, sleep = json.loads(job.payload)
        if sleep:
            async with slots:
                await asyncio.sleep(sleep)
        output = branch_output(index)
        if flow and await fetch(handmade_join.FINISH_BRANCH, flow, index, json.dumps(output)) == 0:
            await enqueue(queries, "join", [flow])

    async def join(job: Job) -> None:
        await fetch(handmade_join.JOIN, json.loads(job.payload))

    for handler in (plan, branch, join):
        manager.entrypoint(handler.__name__)(handler)
    await manager.run(batch_size=BATCH)


@contextmanager
def serve() -> Iterator[Runner]:
    async def drain(runs: int, branches: int, sleep: float) -> list[int]:
        ids = await enqueue(queries, "branch", [(None, index, sleep) for index in range(branches)] * runs)
        while await connection.fetchval("SELECT max(id) FROM pgqueuer"):
            await asyncio.sleep(0.005)
        done = "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful' AND job_id >= $1"
        return [await connection.fetchval(done, min(ids)) / runs] * runs

    async def joined(runs: int, branches: int, sleep: float) -> list[int]:
        return await handmade_join.run_all(
            fetcher(connection), lambda flow: enqueue(queries, "plan", [(flow, branches, sleep)]), runs, branches
        )

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        connection = loop.run(asyncpg.connect(URL))
        queries = Queries(AsyncpgDriver(connection))
        loop.run(queries.install())
        loop.run(connection.execute(handmade_join.SCHEMA))
        with peer_workers():
            yield lambda *work: loop.run((joined if JOINS else drain)(*work))
        loop.run(connection.close())


if __name__ == "__main__":
    uvloop.run(work())

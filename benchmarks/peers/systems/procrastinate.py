"""Procrastinate on uvloop. It stores no results and has no join, so it runs bare or with a hand-made one."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import procrastinate
import psycopg
import uvloop

from benchmarks.measure import Runner, branch_output
from benchmarks.peers.systems import JOINS, SHAPE, SLOTS, URL, handmade_join, peer_workers

logging.getLogger("procrastinate").setLevel(logging.ERROR)
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=URL))


async def fetch(statement: str, *parameters: object) -> Any:
    named = dict(zip("abc", parameters, strict=False))
    rows = await app.connector.execute_query_all_async(statement.format("%(a)s", "%(b)s", "%(c)s"), **named)
    return next((value for row in rows for value in row.values()), None)


@app.task(name="plan")
async def plan(flow: int | None, branches: int, sleep: float) -> list[int]:
    jobs = ({"flow": flow, "index": index, "sleep": sleep} for index in range(branches))
    return list(await branch.batch_defer_async(*jobs))


@app.task(name="branch")
async def branch(flow: int | None, index: int, sleep: float) -> None:
    if sleep:
        await asyncio.sleep(sleep)
    output = branch_output(index)
    if flow and await fetch(handmade_join.FINISH_BRANCH, flow, index, output) == 0:
        await join.defer_async(flow=flow)


@app.task(name="join")
async def join(flow: int) -> None:
    await fetch(handmade_join.JOIN, flow)


async def work() -> None:
    async with app.open_async():
        await app.run_worker_async(concurrency=SLOTS if SHAPE == "io" else 10)


async def drain(runs: int, branches: int, sleep: float) -> list[int]:
    ids = [job for _ in range(runs) for job in await plan(None, branches, sleep)]
    count = "SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded' AND id >= {0}"
    for first in (max(ids), min(ids)):  # The cheap check first: only the last job.
        while (done := await fetch(count, first)) <= max(ids) - first:
            await asyncio.sleep(0.01)
    return [done / runs] * runs


async def joined(runs: int, branches: int, sleep: float) -> list[int]:
    return await handmade_join.run_all(
        fetch, lambda flow: plan.defer_async(flow=flow, branches=branches, sleep=sleep), runs, branches
    )


@contextmanager
def serve() -> Iterator[Runner]:
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        loop.run(app.connector.open_async())
        loop.run(app.schema_manager.apply_schema_async())
        with psycopg.connect(URL) as connection:
            connection.execute(handmade_join.SCHEMA)
        with peer_workers():
            yield lambda *work: loop.run((joined if JOINS else drain)(*work))
        loop.run(app.connector.close_async())


if __name__ == "__main__":
    uvloop.run(work())

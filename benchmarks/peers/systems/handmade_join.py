"""The join that a user must build for a queue that has none: a counter for each run, and a table of results.

The statements take their placeholders through `format`, because the drivers spell them differently.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks.peers.systems import SHAPE

SCHEMA = """
    CREATE TABLE flow (id serial PRIMARY KEY, pending int, total bigint);
    CREATE TABLE result (flow int, i int, value jsonb, PRIMARY KEY (flow, i));
"""
START = "INSERT INTO flow (pending) VALUES ({0}) RETURNING id"
FINISH_BRANCH = """
    WITH saved AS (INSERT INTO result VALUES ({0}, {1}, {2}) ON CONFLICT DO NOTHING RETURNING 1)
    UPDATE flow SET pending = pending - 1 WHERE id = {0} AND EXISTS (SELECT FROM saved) RETURNING pending
"""
JOIN = """
    UPDATE flow SET total = (SELECT sum((value->>'n')::int) FROM result WHERE flow = {0}) WHERE id = {0} RETURNING id
"""
TOTALS = "SELECT array_agg(total) FROM flow WHERE id >= {0}"

# Runs one of the statements above with its parameters, and returns the first value of its row, if there is one.
Fetch = Callable[..., Awaitable[Any]]


async def run_all(fetch: Fetch, plan: Callable[[int], Awaitable[object]], runs: int, branches: int) -> list[int]:
    """Start each run and enqueue its plan job, then poll for the sums."""
    flows = []
    for _ in range(runs):
        flows.append(await fetch(START, branches))
        await plan(flows[-1])
    while None in (totals := await fetch(TOTALS, flows[0])):
        await asyncio.sleep(0.001 if SHAPE == "latency" else 0.01)
    return list(totals)

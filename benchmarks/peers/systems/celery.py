"""A Celery chord on Redis. The solo pool with a deep prefetch is its fastest for short tasks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import Celery, chord

from benchmarks.measure import PATIENCE, Runner, branch_work, total
from benchmarks.peers.systems import SHAPE, SLOTS, peer_workers

app = Celery("bench", broker=os.environ["BENCH_REDIS_URL"], backend=os.environ["BENCH_REDIS_URL"])
app.conf.update(worker_prefetch_multiplier=64, worker_enable_remote_control=False)
branch = app.task(name="branch")(branch_work)
join = app.task(name="join")(total)


@app.task(name="plan", bind=True)
def plan(self: Any, branches: int, sleep: float) -> Any:
    return self.replace(chord([branch.s(index, sleep) for index in range(branches)], join.s()))


def run_all(runs: int, branches: int, sleep: float) -> list[int]:
    results = [plan.delay(branches, sleep) for _ in range(runs)]
    return [result.get(timeout=PATIENCE, interval=0.001) for result in results]


@contextmanager
def serve() -> Iterator[Runner]:
    with peer_workers():
        yield run_all


if __name__ == "__main__":
    pool = ["--pool=threads", f"--concurrency={SLOTS}"] if SHAPE == "io" else ["--pool=solo", "--concurrency=1"]
    quiet = ["--loglevel=ERROR", "--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["--quiet", "worker", *pool, *quiet])

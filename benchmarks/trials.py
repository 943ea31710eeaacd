"""Each measurement runs in a process and a database of its own, so that none inherits another's state."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from benchmarks import processes
from benchmarks.measure import PATIENCE
from devtools.postgres import Postgres


class TrialFailed(Exception):
    pass


def report(record: Mapping[str, object]) -> None:
    """Hand a record from a trial's process to the suite."""
    print(json.dumps(record), flush=True)


@contextmanager
def _database(server: Postgres | None, folder: str) -> Iterator[str]:
    if server is None:
        yield f"sqlite:///{folder}/bench.sqlite3"
        return
    url = server.create_database("bench")
    try:
        yield url
    finally:
        # Dropping forces a checkpoint, so the next trial does not pay for this one's writes.
        server.drop_database("bench")


def run_trial(
    module: str, arguments: Sequence[object], server: Postgres | None, *, python: str = sys.executable, **variables: str
) -> Iterator[dict[str, Any]]:
    """Run a module on a new database (SQLite without a server), and yield its records as it reports them."""
    with (
        tempfile.TemporaryDirectory(prefix="queuety-bench-") as folder,
        tempfile.TemporaryFile("a+", errors="replace") as log,
        _database(server, folder) as url,
        processes.running(
            [python, "-m", module, *map(str, arguments)],
            grace=10,
            env={**os.environ, **variables, "BENCH_DATABASE_URL": url, "BENCH_FOLDER": folder},
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process,
    ):
        assert process.stdout
        watchdog = threading.Timer(2 * PATIENCE, process.terminate)
        watchdog.start()
        try:
            yield from map(json.loads, process.stdout)
        finally:
            watchdog.cancel()
        if process.wait():
            log.seek(0)
            raise TrialFailed(log.read()[-6000:])

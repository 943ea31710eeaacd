"""The real worker command, started and stopped as an operator would."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from benchmarks import processes
from benchmarks.measure import wait_until

MANAGE = [sys.executable, "-m", "django"]


def _relay(lines: Iterable[str], ready: threading.Event) -> None:
    for line in lines:
        sys.stderr.write(line)
        if "Worker ready" in line:
            ready.set()


@contextmanager
def workers(*flags: str, count: int = 1, **variables: str) -> Iterator[list[int]]:
    """Run `count` worker commands for the block, which begins once all are ready. Yields their process ids."""
    with ExitStack() as stack:
        started: dict[subprocess.Popen[str], threading.Event] = {}
        for _ in range(count):
            command = processes.running(
                [*MANAGE, "queuety_worker", *flags],
                grace=5,
                env={**os.environ, **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            process = stack.enter_context(command)
            started[process] = threading.Event()
            threading.Thread(target=_relay, args=(process.stdout, started[process]), daemon=True).start()

        def all_ready() -> bool:
            if any(process.poll() is not None for process in started):
                raise RuntimeError("A worker exited while starting.")
            return all(ready.is_set() for ready in started.values())

        wait_until("the workers are ready", all_ready, limit=120)
        yield [process.pid for process in started]

"""One module for each system. Its `serve()` starts the workers and yields a `measure.Runner`.

Every system gets two processes for its handlers. A peer's module is also its worker: `python -m MODULE`.
The trial is described in the environment, which is how the workers learn of it too.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from benchmarks import processes
from benchmarks.peers.catalogue import IO_SLOTS, SYSTEMS, WORKLOADS

SYSTEM = os.environ["BENCH_SYSTEM"]
WORKLOAD = os.environ["BENCH_WORKLOAD"]
URL = os.environ["BENCH_DATABASE_URL"]
SHAPE = WORKLOADS[WORKLOAD].shape
JOINS = SYSTEMS[SYSTEM].joins
PROCESSES = 2
SLOTS = IO_SLOTS // PROCESSES


@contextmanager
def peer_workers(arguments: Sequence[Sequence[str]] = ((),) * PROCESSES) -> Iterator[None]:
    """Run the system's module once for each list of arguments."""
    with ExitStack() as stack:
        for own in arguments:
            stack.enter_context(processes.running([sys.executable, "-m", f"{__name__}.{SYSTEMS[SYSTEM].module}", *own]))
        yield

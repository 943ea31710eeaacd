"""One measurement of one system: `python -m benchmarks.peers.trial SIZE`, with the rest in the environment."""

import platform
import sys
from importlib import import_module
from importlib.metadata import version

from benchmarks import processes
from benchmarks.measure import Stopwatch, percentile
from benchmarks.peers.catalogue import IO_SLEEP, SYSTEMS
from benchmarks.peers.systems import SHAPE, SYSTEM
from benchmarks.trials import report


def measure(stopwatch: Stopwatch, size: int) -> float:
    """The figure, in the workload's unit."""
    stopwatch.warm_up(IO_SLEEP if SHAPE == "io" else 0)
    match SHAPE:
        case "fanout":
            return size / stopwatch.seconds(1, size)
        case "many":
            return size / stopwatch.seconds(size, 10)
        case "latency":
            return 1000 * percentile(stopwatch.latencies(size), 0.5)
        case "io":
            return stopwatch.seconds(1, size, IO_SLEEP)


if __name__ == "__main__":
    processes.unwind_on_sigterm()
    system = SYSTEMS[SYSTEM]
    with import_module(f"benchmarks.peers.systems.{system.module}").serve() as runner:
        value = measure(Stopwatch(runner, joins=system.joins), int(sys.argv[1]))
    report({"value": value, "versions": {"Python": platform.python_version(), system.package: version(system.package)}})

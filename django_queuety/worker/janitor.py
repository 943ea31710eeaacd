"""The signals that stop a worker, and killing a child with everything that it started.

Run as a script, this is a small process beside the worker that kills every child once the
worker is gone. A child cannot be trusted to notice: its handler may hold the GIL for ever.
It reads lines of `+pid` and `-pid`, and its input ends when the worker dies, however it dies.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil


def stop_signals() -> list[signal.Signals]:
    """The signals that stop a worker. A SIGHUP that is ignored, as under `nohup`, stays ignored."""
    names = ["SIGINT", "SIGTERM", "SIGBREAK"]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        names.append("SIGHUP")
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextmanager
def catching_stop_signals(action: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can catch signals, so on another this does nothing."""
    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, action) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def kill_tree(pid: int) -> None:
    family = []
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        family = [*process.children(recursive=True), process]
    if pid == os.getpid():
        family = family[:-1]
    for member in reversed(family):  # The child first, so that no handler sees its subprocess die.
        with suppress(psutil.Error):
            member.kill()
    kill_group(pid)


def kill_group(pid: int) -> None:
    """A child leads a process group, which finds its descendants even after they have lost their parent."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def main() -> None:
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    children: set[int] = set()
    for line in sys.stdin:
        (children.add if line[0] == "+" else children.discard)(int(line[1:]))
    for pid in children:
        kill_tree(pid)


if __name__ == "__main__":
    main()

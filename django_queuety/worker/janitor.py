"""Killing a child with everything that it started.

Run as a script, this is a small process beside the worker that does so for every child once the
worker is gone. A child cannot be trusted to notice: its handler may hold the GIL for ever.
It reads lines of `+pid` and `-pid`, and its input ends when the worker dies, however it dies.
"""

import os
import signal
import sys
from contextlib import suppress

import psutil

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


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
    if hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def main() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    children: set[int] = set()
    for line in sys.stdin:
        (children.add if line[0] == "+" else children.discard)(int(line[1:]))
    for pid in children:
        kill_tree(pid)


if __name__ == "__main__":
    main()

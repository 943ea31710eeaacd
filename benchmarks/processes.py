"""Child processes that never outlive the code that started them."""

import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from benchmarks import ROOT


def unwind_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))


def family(pid: int) -> list[psutil.Process]:
    """A process, then its descendants."""
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


@contextmanager
def running(command: Sequence[str], *, grace: float = 0, **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Run a command for the block. Afterwards it has `grace` seconds to obey SIGTERM, and its family is killed."""
    # A trial's stdout carries its figures, so nothing that it starts may write there.
    options.setdefault("stdout", sys.stderr)
    process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, text=True, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            members = family(process.pid)
            process.terminate()
            psutil.wait_procs(members[:1], grace)
            for member in members:
                try:
                    member.kill()
                except psutil.NoSuchProcess:
                    continue
        process.wait()


def cpu_seconds(pids: list[int]) -> float:
    """What these processes and their descendants have used, with descendants that have ended."""
    total = 0.0
    for process in (member for pid in pids for member in family(pid)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total

"""A private Redis for Celery. It saves nothing, which is its fastest setting."""

import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks import processes
from benchmarks.measure import wait_until
from devtools.ports import free_port
from devtools.postgres import LOOPBACK


@contextmanager
def redis_server() -> Iterator[str]:
    """Yields the server's URL."""
    program = shutil.which("redis-server") or sys.exit("Celery needs redis-server. Install it, or use --systems.")
    port, password = free_port(), secrets.token_hex(12)

    def listening() -> bool:
        with socket.socket() as probe:
            return not probe.connect_ex((LOOPBACK, port))

    command = [program, "--bind", LOOPBACK, "--port", str(port), "--requirepass", password, "--save", ""]
    with processes.running(command, stdout=subprocess.DEVNULL):
        wait_until("Redis listens", listening, limit=30)
        yield f"redis://:{password}@{LOOPBACK}:{port}/0"

"""A loopback proxy that puts the database some way off, and counts what is sent to it."""

import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any
from unittest import mock

from django.db import connection

from devtools.postgres import LOOPBACK


def _forward(source: socket.socket, sink: socket.socket, delay: float, sends: Any = None) -> None:
    """Carry one direction. Reading never waits for a delivery, so the delay does not also limit bandwidth."""
    in_flight: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

    def receive() -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                in_flight.put((time.monotonic() + delay, data))
                if sends is not None:
                    with sends.get_lock():
                        sends.value += 1
        in_flight.put((0, b""))

    def deliver() -> None:
        with suppress(OSError):
            for due, data in iter(in_flight.get, (0, b"")):
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)  # An event loop's timers would round this up to a millisecond.
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    for half in (receive, deliver):
        threading.Thread(target=half, daemon=True).start()


def _serve(listener: socket.socket, port: int, round_trip: float, sends: Any) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection((LOOPBACK, port))
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _forward(client, server, round_trip / 2, sends)
        _forward(server, client, round_trip / 2)


@contextmanager
def distant_database(round_trip: float) -> Iterator[Callable[[], int]]:
    """Send this process, and workers started in the block, through the proxy. Yields the count of sends so far."""
    context = multiprocessing.get_context("spawn")  # A process of its own, so that it never waits for the caller's GIL.
    sends, port = context.Value("q", 0), int(connection.settings_dict["PORT"])
    with socket.create_server((LOOPBACK, 0)) as listener:
        proxy = context.Process(target=_serve, args=(listener, port, round_trip, sends), daemon=True)
        proxy.start()
        detour = listener.getsockname()[1]
    url = os.environ["BENCH_DATABASE_URL"].replace(f":{port}/", f":{detour}/")
    try:
        with (
            mock.patch.dict(os.environ, BENCH_DATABASE_URL=url),
            mock.patch.dict(connection.settings_dict, PORT=detour),
        ):
            connection.close()
            yield lambda: int(sends.value)
    finally:
        connection.close()
        proxy.kill()
        proxy.join()

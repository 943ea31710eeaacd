"""Telling whether a connection has a server process to itself, or shares several through a pooler.

A pooler gives its clients process ids of its own making, so an id that differs from the real one proves a pooler.
An equal id may be chance, so it takes a second sign to trust it.
"""

import os
import socket
import threading
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any

import psycopg
from psycopg.pq import ExecStatus

from django_queuety.db.unpooled import parameters_of

Driver = psycopg.Connection[Any]


class Path(Enum):
    """What lies between a connection and the server."""

    STRAIGHT = auto()  # Nothing: the server sees this very socket.
    RELAYED = auto()  # Something that seems only to pass bytes on, such as a cloud's proxy. That cannot be proved.
    POOLED = auto()


@dataclass
class Route:
    """What this process has learned of the way to one database."""

    is_pooled: bool | None = None
    loses_statements: bool = False  # A prepared statement has gone missing there.
    lock: threading.Lock = field(default_factory=threading.Lock)


def route_of(driver: Driver) -> Route:
    return _route(os.getpid(), driver.info.host, driver.info.port, driver.info.dbname)


@cache
def _route(process: int, host: str, port: int, database: str) -> Route:
    """A fork gets routes of its own, because it may have copied a lock that was held."""
    return Route()


def path_of(driver: Driver) -> Path:
    route = route_of(driver)
    if not _has_true_id(driver):
        route.is_pooled = True
        return Path.POOLED
    if _ask(driver, "SELECT inet_client_port()") == _local_port(driver):
        return Path.STRAIGHT
    with route.lock:
        if route.is_pooled is None:
            route.is_pooled = _ask_witness(driver)
    return Path.RELAYED if route.is_pooled is False else Path.POOLED


def _ask_witness(driver: Driver) -> bool | None:
    """Whether a second connection shows a pooler, or None if none can be made now.

    A pooler would have to guess that one's id too, and to give neither connection the other's server process.
    """
    try:
        with psycopg.connect(**parameters_of(driver), autocommit=True) as witness:
            is_apart = witness.info.backend_pid != driver.info.backend_pid and _has_true_id(witness)
    except psycopg.OperationalError:
        return None
    return not (is_apart and _has_true_id(driver))


def _has_true_id(driver: Driver) -> bool:
    return _ask(driver, "SELECT pg_backend_pid()") == driver.info.backend_pid


def _ask(driver: Driver, sql: str) -> int | None:
    """Straight to libpq, which begins no transaction. Within one, even a pooler keeps to one server process."""
    result = driver.pgconn.exec_(sql.encode())
    if result.status != ExecStatus.TUPLES_OK:
        raise psycopg.OperationalError(result.get_error_message())
    value = result.get_value(0, 0)
    return None if value is None else int(value)


def _local_port(driver: Driver) -> int | None:
    """A Unix socket has none."""
    with socket.socket(fileno=socket.dup(driver.fileno())) as own:
        address = own.getsockname()
    if not isinstance(address, tuple):
        return None
    _host, port, *_ = address
    return int(port)

"""Every private name of Django and asgiref that the app relies on. tests/test_compat.py has a test for each."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar
from functools import cache
from types import MethodType
from typing import Any

from asgiref import local
from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.dispatch import Signal
from django.utils.functional import cached_property

# What `connect()` starts afresh on a wrapper. Atomic blocks keep their state in these.
TRANSACTION_STATE = frozenset(
    {
        "atomic_blocks",
        "closed_in_transaction",
        "commit_on_exit",
        "in_atomic_block",
        "needs_rollback",
        "savepoint_ids",
        "savepoint_state",
    }
)
# What is true of one wrapper alone, and must never be copied to another.
WRAPPERS_OWN = frozenset(
    {
        "close_at",
        "connection",
        "errors_occurred",
        "health_check_done",
        "health_check_enabled",
        "queries_log",
        "run_on_commit",
        "wrap_database_errors",
    }
)


def live_receivers(signal: Signal, sender: object) -> list[Callable[..., Any]]:
    """The receivers that `signal.send(sender)` would call, `def` ones first."""
    plain, coroutines = signal._live_receivers(sender)
    return [*plain, *coroutines]


def commit_callbacks(wrapper: BaseDatabaseWrapper) -> list[Callable[[], object]]:
    """What `on_commit` has registered, oldest first."""
    return [callback for _savepoints, callback, *_ in wrapper.run_on_commit]


def take_commit_callbacks(wrapper: BaseDatabaseWrapper) -> list[Callable[[], object]]:
    callbacks, wrapper.run_on_commit = commit_callbacks(wrapper), []
    return callbacks


def savepoints(wrapper: BaseDatabaseWrapper) -> list[str | None]:
    """The wrapper's own list, with an entry for each inner atomic block. It is None if the block has no savepoint."""
    return wrapper.savepoint_ids  # type: ignore[return-value]


def attach(wrapper: BaseDatabaseWrapper, driver_connection: Any) -> None:
    """Do to a wrapper what `connect()` does, with a connection that is already open."""
    wrapper.connection = driver_connection
    wrapper.in_atomic_block = wrapper.needs_rollback = wrapper.closed_in_transaction = wrapper.errors_occurred = False
    wrapper.savepoint_ids = []
    wrapper.atomic_blocks = []


def move_to_this_thread(wrapper: BaseDatabaseWrapper) -> None:
    wrapper._thread_ident = threading.get_ident()  # type: ignore[attr-defined]


def override(wrapper: BaseDatabaseWrapper, *, connect: Callable[[], None], disconnect: Callable[[], None]) -> None:
    """Replace the steps at which one wrapper opens and closes its driver's connection."""
    vars(wrapper).update(connect=connect, _close=disconnect)


def end_override(wrapper: BaseDatabaseWrapper) -> None:
    for name in ("connect", "_close"):
        vars(wrapper).pop(name, None)


def cached_values(instance: object) -> dict[str, Any]:
    """What its cached properties have worked out so far."""
    values = vars(instance)
    return {name: values[name] for name in cached_properties(type(instance)) & values.keys()}  # type: ignore[arg-type]


@cache
def cached_properties(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if isinstance(getattr(kind, name, None), cached_property))


def wrapper_storage() -> Any:
    """The object in whose attributes `django.db.connections` keeps its wrappers, by alias."""
    return connections._connections  # type: ignore[attr-defined]


def set_wrapper_storage(storage: object) -> None:
    connections._connections = storage  # type: ignore[attr-defined]


def local_values(stored: object) -> dict[str, Any] | None:
    """The attributes of an asgiref `Local`, if `stored` is the value of its context variable.

    Older versions of asgiref store a plain dict, which needs no translating.
    """
    return stored.data if type(stored) is getattr(local, "_Storage", None) else None  # type: ignore[attr-defined]


def local_storage(values: dict[str, Any]) -> object:
    """The reverse of `local_values`. Only the calling thread can read the result."""
    return local._Storage(threading.get_ident(), values)


def thread_sensitive_setting(executor: Executor) -> tuple[ContextVar[Any], object]:
    """A context variable, and the value under which `sync_to_async` submits its calls to `executor`."""
    value = ThreadSensitiveContext()
    SyncToAsync.context_to_thread_executor[value] = executor
    return SyncToAsync.thread_sensitive_context, value


def latest_commit_callbacks(wrapper: BaseDatabaseWrapper, count: int) -> list[Callable[[], object]]:
    """The end of `commit_callbacks`, at a cost that does not grow with the rest."""
    return [callback for _savepoints, callback, *_ in wrapper.run_on_commit[-count:]]


def use_plain_connection(
    wrapper: BaseDatabaseWrapper, stock: type[BaseDatabaseWrapper], connect: Callable[[dict[str, Any]], Any]
) -> None:
    """Make one wrapper get its driver's connection from `connect`, and treat it as Django's `stock` backend would.

    A pooling backend overrides these methods, to reach through its proxy and to hand the connection back.
    """
    vars(wrapper).update(
        get_new_connection=connect,
        close=MethodType(BaseDatabaseWrapper.close, wrapper),
        _close=MethodType(BaseDatabaseWrapper._close, wrapper),  # type: ignore[attr-defined]
        _set_autocommit=MethodType(stock._set_autocommit, wrapper),  # type: ignore[attr-defined]
    )

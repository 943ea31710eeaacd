"""The connections that each thread keeps open between jobs."""

import os
import threading
from contextlib import suppress
from operator import itemgetter
from time import monotonic
from typing import Any

from django.db import Error
from django.db import connections as django_connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import compat, db
from django_queuety.db.reuse import ReusableConnection, reusable_class
from django_queuety.runner import connections
from django_queuety.worker.snapshots import shallow_copy

_TRUSTED_SECONDS = 0.02  # A connection that served a job this recently is not checked again.
_address = itemgetter("NAME", "USER", "PASSWORD", "HOST", "PORT", "OPTIONS", "AUTOCOMMIT", "TIME_ZONE")


def own_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A copy of one database's settings that can be changed without harm."""
    return {**settings, "OPTIONS": dict(settings["OPTIONS"])}


class KeptConnection:
    """An open connection, and what opening it did to its wrapper."""

    def __init__(self, like: BaseDatabaseWrapper) -> None:
        self.address = _address(own_settings(like.settings_dict))
        self.opened_at = self.used_at = monotonic()
        self._must_write = like.alias == db.alias()
        owner = type(like)(own_settings(like.settings_dict), like.alias)
        before = {name: shallow_copy(value) for name, value in vars(owner).items()}
        # Receivers may use the ORM. They must find the connection that is being opened, and nothing of the job's.
        with connections.entered(None):
            django_connections[like.alias] = owner
            try:
                self.connection: ReusableConnection = reusable_class(owner)(owner)
            except BaseException:
                with suppress(Error):
                    owner.close()
                raise
            finally:
                del django_connections[like.alias]
        self._attributes = {
            name: value
            for name, value in vars(owner).items()
            if name not in compat.WRAPPERS_OWN | compat.TRANSACTION_STATE
            and (name not in before or before[name] != value)
        }
        self._features = {name: value for name, value in vars(owner.features).items() if name != "connection"}

    def can_serve(self, wrapper: BaseDatabaseWrapper) -> bool:
        now, connection = monotonic(), self.connection
        return (
            _address(wrapper.settings_dict) == self.address
            and not connection.is_outdated(now - self.opened_at, must_write=self._must_write)
            and (now - self.used_at < _TRUSTED_SECONDS or self._answers())
        )

    def _answers(self) -> bool:
        owner = self.connection.owner
        if not owner.is_usable():
            return False
        if not owner.autocommit:
            owner.rollback()  # The check began a transaction.
        return True

    def introduce(self, wrapper: BaseDatabaseWrapper) -> None:
        """Give a job's wrapper what the backend and the `connection_created` receivers gave this connection's."""
        attributes = vars(wrapper)
        for name, value in self._attributes.items():
            if name == "execute_wrappers":
                wrapper.execute_wrappers[:0] = value  # The job may have added one already, and will pop it.
            else:
                attributes[name] = shallow_copy(value)
        vars(wrapper.features).update(self._features)


class _Shelf(threading.local):
    def __init__(self) -> None:
        self.kept: dict[str, KeptConnection] = {}  # Those that no job has borrowed, by alias.


_shelf = _Shelf()
_inherited: list[object] = []


def take(wrapper: BaseDatabaseWrapper) -> KeptConnection:
    """A sound connection for `wrapper`: the calling thread's, or else a new one."""
    if kept := _shelf.kept.pop(wrapper.alias, None):
        if kept.can_serve(wrapper):
            return kept
        kept.connection.close()
    return KeptConnection(wrapper)


def give_back(kept: KeptConnection, alias: str) -> None:
    """Reset it and keep it for the thread's next job, or else close it."""
    if kept.connection.reset() and _shelf.kept.setdefault(alias, kept) is kept:
        kept.used_at = monotonic()
    else:
        kept.connection.close()


def close_kept() -> None:
    """Close the calling thread's connections."""
    while _shelf.kept:
        _, kept = _shelf.kept.popitem()
        kept.connection.close()


def _leave_to_the_parent() -> None:
    """A fork must neither use the connections that it inherits nor close them, as freeing them might."""
    _inherited.append(_shelf.kept)
    _shelf.kept = {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)

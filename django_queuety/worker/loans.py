"""The connections that each thread keeps open, and lends to one job after another."""

import os
import threading
from collections import defaultdict
from contextlib import suppress
from operator import itemgetter
from time import monotonic
from typing import Any
from weakref import ref

from django.db import Error
from django.db import connections as django_connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import compat, db
from django_queuety.db.reuse import ReusableConnection, Settings, reusable_class
from django_queuety.runner import connections
from django_queuety.runner.connections import JobConnections, Loan

_TRUSTED_SECONDS = 0.02  # A connection that served a job this recently is not checked again.
_CONTAINERS = (list, dict, set)
_address = itemgetter("NAME", "USER", "PASSWORD", "HOST", "PORT", "OPTIONS", "AUTOCOMMIT", "TIME_ZONE")


def _own_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {**settings, "OPTIONS": dict(settings["OPTIONS"])}


def _is_as_configured(wrapper: BaseDatabaseWrapper) -> bool:
    """False for a wrapper that a job has made from settings of its own."""
    return wrapper.settings_dict == django_connections.settings.get(wrapper.alias)


class _Attributes:
    """An object's attributes, as they are now."""

    def __init__(self, instance: object) -> None:
        self._instance = instance
        self._values = {name: _shallow_copy(value) for name, value in vars(instance).items()}
        self._containers = [(name, value) for name, value in self._values.items() if type(value) in _CONTAINERS]

    def restore(self) -> None:
        attributes = vars(self._instance)
        if attributes.keys() != self._values.keys():
            cached = compat.cached_values(self._instance)  # Such as the server's version, which takes a query.
            self._values = {name: value for name, value in cached.items() if "timezone" not in name} | self._values
            for name in attributes.keys() - self._values.keys():
                del attributes[name]
        attributes.update(self._values)
        for name, value in self._containers:
            attributes[name] = value.copy()


class _Kept:
    """An open connection, and what opening it did to its wrapper."""

    def __init__(self, like: BaseDatabaseWrapper) -> None:
        self.address = _address(_own_settings(like.settings_dict))
        self.opened_at = self.used_at = monotonic()
        self._must_write = like.alias == db.alias()
        owner = type(like)(_own_settings(like.settings_dict), like.alias)
        before = {name: _shallow_copy(value) for name, value in vars(owner).items()}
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
                attributes[name] = _shallow_copy(value)
        vars(wrapper.features).update(self._features)


def _shallow_copy(value: Any) -> Any:
    return value.copy() if type(value) in _CONTAINERS else value


class _Shelf(threading.local):
    def __init__(self) -> None:
        self.kept: dict[str, _Kept] = {}  # Those that no job has borrowed, by alias.
        self.spare: dict[str, list[WorkerLoan]] = defaultdict(list)  # Loans that have ended, by alias.


_shelf = _Shelf()
_parents: list[object] = []
# What wrappers' `features` and `ops` have worked out, by alias. Some of it takes a query, which no job should repeat.
_known_features: dict[str, dict[str, Any]] = defaultdict(dict)
_known_ops: dict[str, dict[str, Any]] = defaultdict(dict)


def new_job_connections() -> JobConnections:
    return JobConnections(WorkerLoan, _renewed_loan)


def _renewed_loan(alias: str) -> "WorkerLoan | None":
    if not (spare := _shelf.spare.get(alias)) or alias not in django_connections.settings:
        return None
    loan = spare.pop()
    loan.renew()
    return loan


def close_kept() -> None:
    """Close the calling thread's connections."""
    while _shelf.kept:
        _, kept = _shelf.kept.popitem()
        kept.connection.close()


def _leave_to_the_parent() -> None:
    """A fork must neither use the connections that it inherits nor close them, as freeing them might."""
    _parents.append(_shelf.kept)
    _shelf.kept = {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)


class WorkerLoan(Loan):
    """It borrows when the job first needs a connection, so a job that makes no query costs the database nothing."""

    def __init__(self, wrapper: BaseDatabaseWrapper) -> None:
        super().__init__(wrapper)
        self._kept: _Kept | None = None
        self._settings: Settings = {}  # What the job had set when it last let go of a connection.
        self._introduced = False
        self._cursors: set[ref[Any]] = set()
        self._spare: list[WorkerLoan] | None = None  # Where it goes when it ends, if its wrapper can be renewed.
        self._vendor = reusable_class(wrapper)
        self._create_cursor = wrapper.create_cursor
        wrapper.settings_dict = _own_settings(wrapper.settings_dict)
        vars(wrapper.features).update(_known_features[wrapper.alias])
        vars(wrapper.ops).update(_known_ops[wrapper.alias])
        self._vendor.prepare(wrapper)
        if wrapper.connection is None:  # Otherwise the job has installed a connection of its own making.
            compat.override(wrapper, connect=self._borrow, disconnect=self._close)
            vars(wrapper)["create_cursor"] = self._create_watched_cursor
            # Making a wrapper costs a tenth of a query. Other backends may do more in it than set attributes.
            if type(wrapper).__module__.startswith("django.") and _is_as_configured(wrapper):
                self._spare = _shelf.spare[wrapper.alias]
                wrapper.ops.compiler("SQLCompiler")  # It keeps the module, which no job then has to look up.
                self._as_new = [_Attributes(part) for part in (wrapper, wrapper.features, wrapper.ops)]

    def renew(self) -> None:
        """Make the wrapper as it was when it was new."""
        if self._kept:  # Something has held on to the wrapper since its job ended, and has used it.
            self._close()
        wrapper = self.wrapper
        for attributes in self._as_new:
            attributes.restore()
        wrapper.queries_log.clear()
        wrapper.settings_dict = _own_settings(django_connections.settings[wrapper.alias])
        compat.move_to_this_thread(wrapper)
        self._settings, self._introduced = {}, False

    def _borrow(self) -> None:
        wrapper = self.wrapper
        self._close(keep_settings=True)
        kept = _shelf.kept.pop(wrapper.alias, None)
        if kept and not kept.can_serve(wrapper):
            kept.connection.close()
            kept = None
        kept = kept or _Kept(wrapper)
        if self._settings:
            try:
                kept.connection.apply(self._settings)
            except Error:
                kept.connection.close()
                raise
        if not self._introduced:
            self._introduced = True
            kept.introduce(wrapper)
            if self._spare is None:
                # This is where a backend forgets what it knew of a session, as django-tenants does the search path.
                wrapper.connection = None
                wrapper.close()
        owner = kept.connection.owner
        compat.attach(wrapper, owner.connection)
        wrapper.autocommit = owner.autocommit
        self._kept = kept

    def _create_watched_cursor(self, name: str | None = None) -> Any:
        cursor = self._create_cursor(name)
        if self._kept:
            self._kept.connection.watch_cursor(cursor)
            self._cursors.add(ref(cursor, self._cursors.discard))
        return cursor

    def _open_cursors(self) -> list[Any]:
        cursors = [reference() for reference in list(self._cursors)]
        return [cursor for cursor in cursors if cursor is not None and not getattr(cursor, "closed", False)]

    def _close(self, *, keep_settings: bool = False) -> None:
        if self._kept:
            self._kept.connection.close()
            self._kept = None
        if not keep_settings:
            self._settings = {}

    def _give_back(self, kept: _Kept) -> None:
        self._kept = self.wrapper.connection = None
        if kept.connection.reset() and _shelf.kept.setdefault(self.wrapper.alias, kept) is kept:
            kept.used_at = monotonic()
        else:
            kept.connection.close()

    def is_unfinished(self) -> bool:
        wrapper = self.wrapper
        if wrapper.in_atomic_block:
            return True
        if wrapper.connection is None or not self._vendor.in_transaction(wrapper):
            return False
        # Where the settings turn autocommit off, merely reading opens a transaction.
        return wrapper.settings_dict["AUTOCOMMIT"] or self._kept is None or self._kept.connection.has_written()

    def pause(self) -> bool:
        wrapper, kept = self.wrapper, self._kept
        if kept is None:
            return wrapper.connection is None and not wrapper.in_atomic_block
        if wrapper.in_atomic_block or (self._cursors and self._open_cursors()):
            return False
        if (settings := kept.connection.read_settings()) is None:
            return False
        self._settings = settings
        self._give_back(kept)
        return True

    def resume(self) -> None:
        compat.move_to_this_thread(self.wrapper)

    def end(self) -> None:
        wrapper = self.wrapper
        if kept := self._kept:
            for cursor in self._open_cursors() if self._cursors else ():
                with suppress(Exception):
                    cursor.close()
            self._give_back(kept)
        elif wrapper.connection is not None:
            with suppress(Exception):
                wrapper.close()
        if self._spare is not None:
            self._spare.append(self)
            return
        # Whoever still holds the wrapper now has an ordinary one, which would open its own connection.
        compat.end_override(wrapper)
        vars(wrapper).pop("create_cursor", None)
        _known_features[wrapper.alias].update(compat.cached_values(wrapper.features))
        _known_ops[wrapper.alias].update(compat.cached_values(wrapper.ops))

    def transactions_ended(self) -> int:
        return self._kept.connection.transactions_ended if self._kept else 0

    def engine_settings(self) -> Settings:
        return self._kept.connection.engine_settings() if self._kept else {}

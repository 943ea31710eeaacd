"""A job's wrapper in a worker, and the connection that it borrows."""

import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any
from weakref import ref

from django.db import Error
from django.db import connections as django_connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety import compat
from django_queuety.db.reuse import Settings, reusable_class
from django_queuety.runner.connections import JobConnections, Loan
from django_queuety.worker.kept import KeptConnection, give_back, own_settings, take
from django_queuety.worker.snapshots import Snapshot


class _Spares(threading.local):
    """Loans that have ended, and whose wrappers can serve another job."""

    def __init__(self) -> None:
        self.by_alias: dict[str, list[WorkerLoan]] = defaultdict(list)


_spares = _Spares()
# What wrappers' `features` and `ops` have worked out, by alias. Some of it takes a query, which no job should repeat.
_known_features: dict[str, dict[str, Any]] = defaultdict(dict)
_known_ops: dict[str, dict[str, Any]] = defaultdict(dict)


def new_job_connections() -> JobConnections:
    return JobConnections(WorkerLoan, _renewed_loan)


def _renewed_loan(alias: str) -> "WorkerLoan | None":
    if not (spare := _spares.by_alias.get(alias)) or alias not in django_connections.settings:
        return None
    loan = spare.pop()
    loan.renew()
    return loan


def _is_as_configured(wrapper: BaseDatabaseWrapper) -> bool:
    """False for a wrapper that a job has made from settings of its own."""
    return wrapper.settings_dict == django_connections.settings.get(wrapper.alias)


class WorkerLoan(Loan):
    """It borrows when the job first needs a connection, so a job that makes no query costs the database nothing."""

    def __init__(self, wrapper: BaseDatabaseWrapper) -> None:
        super().__init__(wrapper)
        self._kept: KeptConnection | None = None
        self._settings: Settings = {}  # What the job had set when it last let go of a connection.
        self._introduced = False
        self._cursors: set[ref[Any]] = set()
        self._spare: list[WorkerLoan] | None = None  # Where it goes when it ends, if its wrapper can be renewed.
        self._vendor = reusable_class(wrapper)
        self._create_cursor = wrapper.create_cursor
        wrapper.settings_dict = own_settings(wrapper.settings_dict)
        vars(wrapper.features).update(_known_features[wrapper.alias])
        vars(wrapper.ops).update(_known_ops[wrapper.alias])
        self._vendor.prepare(wrapper)
        if wrapper.connection is None:  # Otherwise the job has installed a connection of its own making.
            compat.override(wrapper, connect=self._borrow, disconnect=self._close)
            vars(wrapper)["create_cursor"] = self._create_watched_cursor
            # Making a wrapper costs a tenth of a query. Other backends may do more in it than set attributes.
            if type(wrapper).__module__.startswith("django.") and _is_as_configured(wrapper):
                self._spare = _spares.by_alias[wrapper.alias]
                wrapper.ops.compiler("SQLCompiler")  # It keeps the module, which no job then has to look up.
                self._as_new = [
                    Snapshot(wrapper, forget=("timezone", "timezone_name")),  # Those follow the settings.
                    Snapshot(wrapper.features),
                    Snapshot(wrapper.ops),
                ]

    def renew(self) -> None:
        """Make the wrapper as it was when it was new."""
        if self._kept:  # Something has held on to the wrapper since its job ended, and has used it.
            self._close()
        wrapper = self.wrapper
        for snapshot in self._as_new:
            snapshot.restore()
        wrapper.queries_log.clear()
        wrapper.settings_dict = own_settings(django_connections.settings[wrapper.alias])
        compat.move_to_this_thread(wrapper)
        self._settings, self._introduced = {}, False

    def _borrow(self) -> None:
        wrapper = self.wrapper
        if self._kept:  # The job has called connect() itself.
            self._close()
        kept = take(wrapper)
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

    def _close(self) -> None:
        if self._kept:
            self._kept.connection.close()
            self._kept = None
        self._settings = {}

    def _give_back(self, kept: KeptConnection) -> None:
        self._kept = self.wrapper.connection = None
        give_back(kept, self.wrapper.alias)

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
        self.dissolve()  # Something may still hold the wrapper.
        _known_features[wrapper.alias].update(compat.cached_values(wrapper.features))
        _known_ops[wrapper.alias].update(compat.cached_values(wrapper.ops))

    def dissolve(self) -> None:
        compat.end_override(self.wrapper)
        vars(self.wrapper).pop("create_cursor", None)

    def transactions_ended(self) -> int:
        return self._kept.connection.transactions_ended if self._kept else 0

    def engine_settings(self) -> Settings:
        return self._kept.connection.engine_settings() if self._kept else {}

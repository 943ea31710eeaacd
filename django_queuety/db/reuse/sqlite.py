"""SQLite: connecting is cheap, so a connection is replaced once a job has done more than read and write rows."""

import re
from contextlib import suppress
from functools import cache
from operator import attrgetter
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from django_queuety.db.reuse.base import ReusableConnection, Settings, driver_of

_ORDINARY = re.compile(
    r"\s*(?:(?P<end>COMMIT|END|ROLLBACK(?!\s+(?:TRANSACTION\s+)?TO\b))"
    r"|SELECT|INSERT|UPDATE|DELETE|REPLACE|WITH|VALUES|EXPLAIN|BEGIN|SAVEPOINT|RELEASE|ROLLBACK)\b",
    re.IGNORECASE,
)
_COMMENTS = re.compile(r"(?:\s*(?:--[^\n]*|/\*.*?\*/))+", re.DOTALL)


@cache
def _with_closed(kind: type) -> type:
    def close(cursor: Any) -> None:
        cursor.closed = True
        kind.close(cursor)  # type: ignore[attr-defined]

    return type(kind.__name__, (kind,), {"closed": False, "close": close})


class ReusableSQLite(ReusableConnection):
    driver_state = attrgetter("isolation_level", "row_factory", "text_factory")

    def __init__(self, owner: BaseDatabaseWrapper) -> None:
        super().__init__(owner)
        self._changed = False
        self.driver.set_trace_callback(self._note)

    def _note(self, sql: str) -> None:
        found = _ORDINARY.match(sql)
        if not found and (comments := _COMMENTS.match(sql)):
            if comments.end() == len(sql):  # SQLite reports its own inner statements as comments.
                return
            found = _ORDINARY.match(sql, comments.end())
        if not found:
            self._changed = True
        elif found["end"]:
            self.transactions_ended += 1

    @classmethod
    def prepare(cls, wrapper: BaseDatabaseWrapper) -> None:
        # A half-read result holds a read lock. A worker's next commit would wait for it, and every other reader
        # would wait for that commit. So `iterator()` fetches all its rows at once.
        wrapper.features.can_use_chunked_reads = False

    @classmethod
    def in_transaction(cls, wrapper: BaseDatabaseWrapper) -> bool:
        with suppress(wrapper.Database.Error):  # type: ignore[attr-defined]
            return bool(driver_of(wrapper).in_transaction)
        return False  # It is closed.

    def watch_cursor(self, cursor: Any) -> None:
        cursor.__class__ = _with_closed(type(cursor))  # type: ignore[arg-type]

    def read_settings(self) -> Settings | None:
        return {} if self.reset() else None

    def reset(self) -> bool:
        with suppress(self.owner.Database.Error):  # type: ignore[attr-defined]
            return not (self._changed or self.driver.in_transaction or self._is_driver_changed())
        return False

    def close(self) -> None:
        with suppress(self.owner.Database.Error):  # type: ignore[attr-defined]
            self.driver.rollback()  # Closing keeps the write lock for as long as any cursor is alive.
        super().close()

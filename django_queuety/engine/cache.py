"""Definitions and states that a worker has read, so that a wide fan-out reads them once."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from django_queuety import codec
from django_queuety.db import Session
from django_queuety.engine.rows import RUNS, Contents, RunRow

_MAX_BYTES = 64 * 1024 * 1024
_ENTRY_BYTES = 4096
# What is in use stays whatever its size, or two large runs would evict each other at every turn.
_IN_USE_SECONDS = 2
_IDLE_SECONDS = 60


class _Entry(NamedTuple):
    revision: int
    contents: Contents
    size: int
    used: float


class ContentsCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._size = 0

    def fill(self, session: Session, runs: Iterable[RunRow]) -> None:
        """Give each run its contents."""
        missing = {}
        for run in runs:
            entry = self._entries.get(run.id)
            if entry and entry.revision == run.revision:
                run.contents = entry.contents
            else:
                missing[run.id] = run
        if missing:
            sql = f"SELECT id, definition, stored_state FROM {RUNS} WHERE id IN :ids"
            for run_id, definition, state in session.query(sql, ids=list(missing)):
                missing[run_id].contents = Contents(definition, codec.split_state(state))

    def keep(self, run: RunRow) -> None:
        old = self._entries.get(run.id)
        same = old and old.contents is run.contents
        size = old.size if old and same else _ENTRY_BYTES + sum(map(len, run.contents.state.values()))
        self.drop(run.id)
        self._entries[run.id] = _Entry(run.revision, run.contents, size, time.monotonic())
        self._size += size

    def drop(self, run_id: int) -> None:
        if entry := self._entries.pop(run_id, None):
            self._size -= entry.size

    def trim(self) -> None:
        now = time.monotonic()
        while self._entries:
            run_id, entry = next(iter(self._entries.items()))
            if now - entry.used < (_IN_USE_SECONDS if self._size > _MAX_BYTES else _IDLE_SECONDS):
                return
            self.drop(run_id)

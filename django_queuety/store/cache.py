"""The contents that a worker has read, so that a wide fan-out reads them once."""

import time
from collections import OrderedDict
from typing import NamedTuple

from django_queuety.store.contents import Contents
from django_queuety.store.rows import LockedRun

_MAX_BYTES = 32 * 1024 * 1024
_ENTRY_BYTES = 4096
_ALWAYS_KEPT = 2  # Whatever their size, or one large run would be read again at every turn.
_IDLE_SECONDS = 60


class _Entry(NamedTuple):
    revision: int
    contents: Contents
    used: float


class ContentsCache:
    """Contents whose jobs the worker holds are in its memory anyway. Of the others, it keeps the latest that fit."""

    def __init__(self) -> None:
        self._in_hand: OrderedDict[int, _Entry] = OrderedDict()  # Both are by run id, with the oldest first.
        self._spare: OrderedDict[int, _Entry] = OrderedDict()
        self._spare_bytes = 0

    def get(self, run: LockedRun) -> Contents | None:
        entry = self._in_hand.get(run.id) or self._spare.get(run.id)
        return entry.contents if entry and entry.revision == run.revision else None

    def keep(self, run: LockedRun, *, in_hand: bool) -> None:
        self.drop(run.id)
        entry = _Entry(run.revision, run.contents, time.monotonic())
        if in_hand:
            self._in_hand[run.id] = entry
            return
        self._spare[run.id] = entry
        self._spare_bytes += _ENTRY_BYTES + run.contents.size
        while self._spare_bytes > _MAX_BYTES and len(self._spare) > _ALWAYS_KEPT:
            self.drop(next(iter(self._spare)))

    def drop(self, run_id: int) -> None:
        self._in_hand.pop(run_id, None)
        if entry := self._spare.pop(run_id, None):
            self._spare_bytes -= _ENTRY_BYTES + entry.contents.size

    def trim(self) -> None:
        """Forget what has not been used for a while. Another worker may have ended those runs."""
        oldest = time.monotonic() - _IDLE_SECONDS
        for entries in (self._in_hand, self._spare):
            while entries and entries[run_id := next(iter(entries))].used < oldest:
                self.drop(run_id)

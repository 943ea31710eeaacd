"""Shared memory in which a child notes the jobs it has started. Its parent can read it when the child cannot speak."""

import ctypes
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import Any

from django_queuety.engine.messages import LeaseKey

JobKey = tuple[LeaseKey, int]  # A lease and an index.

STALL_US = 700_000  # A process that has had no turn for so long is frozen, at least for now.

_WIDTH = 4  # Step id (0 while free), token, index, and the handler's start (0 until then).


class Slot:
    def __init__(self, cells: memoryview) -> None:
        self._cells = cells

    def take(self, lease: LeaseKey, index: int) -> None:
        cells = self._cells
        cells[3], cells[2], cells[1], cells[0] = 0, index, lease[1], lease[0]

    def start(self, now: int) -> None:
        self._cells[3] = now

    def free(self) -> None:
        self._cells[0] = 0


class Slots:
    def __init__(self, count: int) -> None:
        self._array: Any = RawArray(ctypes.c_int64, count * _WIDTH)
        self.pulse_us: Any = RawValue(ctypes.c_int64)  # When the child last looked for messages.

    def _cells(self) -> memoryview:
        return memoryview(self._array).cast("B").cast("q")

    def split(self) -> list[Slot]:
        cells = self._cells()
        return [Slot(cells[first : first + _WIDTH]) for first in range(0, len(cells), _WIDTH)]

    def taken(self) -> dict[JobKey, int]:
        """Each job that has a slot, and when its handler started."""
        cells = self._cells().tolist()
        return {
            (LeaseKey(cells[n], cells[n + 1]), cells[n + 2]): cells[n + 3]
            for n in range(0, len(cells), _WIDTH)
            if cells[n]
        }

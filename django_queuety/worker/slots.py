"""Shared memory in which a child notes what it is doing. Its parent can read it when the child cannot speak."""

from mmap import mmap
from typing import NamedTuple

from django_queuety.engine.messages import LeaseKey
from django_queuety.units import monotonic_us

STALL_US = 700_000  # A process or an event loop that has had no turn for so long is stalled.

# The memory is an array of 64-bit cells. It holds the pulses, then the marks, then the slots.
_CELL_BYTES = 8
_PULSES = 2
_PROCESS_PULSE, _LOOP_PULSE = range(_PULSES)

# A mark is the time at which a job took a slot, and it outlasts the job. Jobs share marks, so a mark
# cannot prove that a job has had a slot. An old one does prove that it has not.
_MARKS = 16_384
_MARK_STRIDE = 7_919  # A prime, which keeps the marks of neighbouring steps apart.

# A slot's cells. The job is named first, so that a reader never pairs a new job with an older one's start.
_SLOT_CELLS = 5
_STEP, _TOKEN, _INDEX, _STATE, _STARTED = range(_SLOT_CELLS)
_FREE, _PREPARING, _RUNNING = range(3)


class JobKey(NamedTuple):
    lease: LeaseKey
    index: int  # type: ignore[assignment]  # It hides tuple.index, which nobody needs.


class Slot:
    def __init__(self, cells: memoryview, marks: memoryview) -> None:
        self._cells = cells
        self._marks = marks

    def take(self, lease: LeaseKey, index: int) -> None:
        cells, (step_id, token) = self._cells, lease
        cells[_STEP], cells[_TOKEN], cells[_INDEX] = step_id, token, index
        cells[_STATE] = _PREPARING
        self._marks[_mark_of(step_id, index)] = monotonic_us()

    def start(self, now: int) -> None:
        self._cells[_STARTED] = now
        self._cells[_STATE] = _RUNNING

    def free(self) -> None:
        self._cells[_STATE] = _FREE

    def move_to(self, cells: memoryview, marks: memoryview) -> None:
        self._cells, self._marks = cells, marks


class Slots:
    def __init__(self, memory: mmap) -> None:
        self._lay_out(memory)
        self.all = [Slot(cells, self._marks) for cells in self._split()]

    @staticmethod
    def bytes_for(count: int) -> int:
        return (_PULSES + _MARKS + count * _SLOT_CELLS) * _CELL_BYTES

    @property
    def pulse_us(self) -> int:
        """When the child last looked for messages."""
        return self._pulses[_PROCESS_PULSE]

    @pulse_us.setter
    def pulse_us(self, now: int) -> None:
        self._pulses[_PROCESS_PULSE] = now

    @property
    def loop_pulse_us(self) -> int:
        """When its event loop last had a turn."""
        return self._pulses[_LOOP_PULSE]

    @loop_pulse_us.setter
    def loop_pulse_us(self, now: int) -> None:
        self._pulses[_LOOP_PULSE] = now

    def taken(self) -> dict[JobKey, int | None]:
        """Each job that has a slot, and when its handler started, if it has."""
        cells, jobs = self._cells.tolist(), {}
        for first in range(0, len(cells), _SLOT_CELLS):
            if (state := cells[first + _STATE]) != _FREE:
                job = JobKey(LeaseKey(cells[first + _STEP], cells[first + _TOKEN]), cells[first + _INDEX])
                jobs[job] = cells[first + _STARTED] if state == _RUNNING else None
        return jobs

    def may_have_taken(self, step_id: int, index: int, since_us: int) -> bool:
        """False if that job has certainly had no slot since then."""
        return self._marks[_mark_of(step_id, index)] >= since_us

    def detach(self) -> None:
        """Write to private memory from now on, as a fork must."""
        self._lay_out(mmap(-1, self.bytes_for(len(self.all))))
        for slot, cells in zip(self.all, self._split(), strict=True):
            slot.move_to(cells, self._marks)

    def _lay_out(self, memory: mmap) -> None:
        cells = memoryview(memory).cast("q")
        self._pulses = cells[:_PULSES]
        self._marks = cells[_PULSES : _PULSES + _MARKS]
        self._cells = cells[_PULSES + _MARKS :]

    def _split(self) -> list[memoryview]:
        return [self._cells[first : first + _SLOT_CELLS] for first in range(0, len(self._cells), _SLOT_CELLS)]


def _mark_of(step_id: int, index: int) -> int:
    return (step_id * _MARK_STRIDE + index) % _MARKS

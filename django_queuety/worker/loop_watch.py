"""A child's watch on its own event loop, from its main thread."""

import sys
import threading

from django_queuety.runner import RunningJob
from django_queuety.units import monotonic_us, to_us
from django_queuety.worker.async_pool import AsyncPool
from django_queuety.worker.slots import STALL_US, Slots

PULSE_SECONDS = 0.2


class LoopWatch:
    def __init__(self, pool: AsyncPool, slots: Slots) -> None:
        self.suspect: RunningJob | None = None  # The job that was on the stalled loop at the last look.
        self._pool = pool
        self._slots = slots
        self._sightings = 0  # Of the suspect, in a row.
        self._thread_id: int | None = None
        self._recovered_us: int | None = None  # When the loop last came out of a stall.
        self._next_look_us = self._last_seen_pulse_us = slots.loop_pulse_us = monotonic_us()
        pool.loop.call_soon_threadsafe(self._pulse)

    def has_stalled_since(self, moment_us: int) -> bool:
        recovered = self._recovered_us is not None and self._recovered_us > moment_us
        return recovered or self._is_stalled(monotonic_us())

    def has_found_blocker(self, now: int) -> bool:
        """True once for each suspect that is seen twice running. A loop that is only busy shows another each time."""
        if now < self._next_look_us:
            return False
        self._next_look_us = now + to_us(PULSE_SECONDS)
        if not self._is_stalled(now):
            self.suspect, self._sightings = None, 0
            return False
        job, pulse = self._pool.running_now(), self._slots.loop_pulse_us
        same = job is self.suspect and pulse == self._last_seen_pulse_us
        self._sightings = self._sightings + 1 if same else 1
        self.suspect, self._last_seen_pulse_us = job, pulse
        return self._sightings == 2

    def place(self) -> str:
        """The line that the loop is running now."""
        frame = None if self._thread_id is None else sys._current_frames().get(self._thread_id)
        if frame is None:
            return "an unknown place"
        return f"{frame.f_globals.get('__name__')}:{frame.f_lineno} in {frame.f_code.co_name}"

    def _is_stalled(self, now: int) -> bool:
        return now - self._slots.loop_pulse_us > STALL_US

    def _pulse(self) -> None:
        now = monotonic_us()
        if self._is_stalled(now):
            self._recovered_us = now
        self._slots.loop_pulse_us, self._thread_id = now, threading.get_ident()
        self._pool.loop.call_later(PULSE_SECONDS, self._pulse)

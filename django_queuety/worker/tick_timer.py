"""When a worker's next tick is due."""

from django_queuety.engine.agenda import Tick
from django_queuety.units import SECOND, monotonic_us
from django_queuety.vocabulary import READY_GAP_US

# A tick has a fixed cost, so under load it waits for a larger batch.
_LINGER_US = 2_000  # For the siblings of a brief job.
_CROWDED_PERIOD_US = 8_000  # From the start of a tick that served several runs.
_STOCKED_PERIOD_US = 15_000  # From the start of the last, while prefetched jobs keep the slots busy.
_CONTENDED_US = 50_000
_STUCK_US = 2 * SECOND


class TickTimer:
    def __init__(self) -> None:
        self.wait_for: int | None = None  # A step whose lock the next tick should wait for.
        self._wanted_us = self._began_us = self._rest_until_us = self._look_again_us = monotonic_us()
        self._stuck: dict[int, int] = {}  # Steps not worth waiting for, and until when.

    @property
    def due_us(self) -> int:
        return max(self._wanted_us, self._rest_until_us)

    @property
    def is_hurried(self) -> bool:
        return self._wanted_us <= monotonic_us()

    def hurry(self) -> None:
        self._wanted_us = monotonic_us()

    def on_hint(self) -> None:
        """Its sender may dispatch more within READY_GAP_US and say nothing."""
        self.hurry()
        self._look_again_us = monotonic_us() + READY_GAP_US

    def on_results(self, *, stocked: bool, siblings_soon: bool) -> None:
        if stocked:
            wanted = self._began_us + _STOCKED_PERIOD_US
        else:
            wanted = monotonic_us() + (_LINGER_US if siblings_soon else 0)
        self._wanted_us = min(self._wanted_us, wanted)

    def on_busy(self) -> None:
        if self.wait_for is not None:
            now = monotonic_us()
            self._stuck = {step: until for step, until in self._stuck.items() if until > now}
            self._stuck[self.wait_for], self.wait_for = now + _STUCK_US, None

    def after(self, tick: Tick, began_us: int, poll_us: int) -> None:
        now, delay = monotonic_us(), poll_us if tick.wake_in_us is None else min(poll_us, tick.wake_in_us)
        self._began_us, self.wait_for = began_us, None
        if tick.contended is not None:
            if self._stuck.get(tick.contended, now) > now:
                delay = min(delay, _CONTENDED_US)
            else:
                self.wait_for, delay = tick.contended, 0
        self._wanted_us = now if tick.again else now + delay
        if began_us < self._look_again_us:
            # Late enough that a tick which comes anyway usually does for it.
            self._wanted_us = min(self._wanted_us, self._look_again_us + 2 * READY_GAP_US)
        runs = {claim.assignment.workflow_id for claim in tick.leases if claim.assignment.plan.may_prefetch}
        self._rest_until_us = began_us + _CROWDED_PERIOD_US if len(runs) > 2 and not tick.again else now

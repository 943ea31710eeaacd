"""The gate of a rate key. It lets starts through evenly, over all workers and runs that share the key."""

from dataclasses import dataclass, field

from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedStep
from django_queuety.store.tables import RATES
from django_queuety.units import SECOND

_SLACK_US = 10_000  # How late a worker may come for a turn without slowing the pace.
_IDLE_US = SECOND // 10  # A key that has had no start for this long has nothing to catch up on.


@dataclass(slots=True, eq=False)
class RateGate:
    """A locked row of `models.RateLimit`. It is a `gates.Gate`."""

    id: str
    next_us: int
    line_us: int
    interval_us: int
    _offered_us: int = field(init=False)  # Where `next_us` would stand if every offer were taken up.

    def begin(self, now: int) -> None:
        self.next_us = now if self.next_us < now - _IDLE_US else max(self.next_us, now - _SLACK_US)
        self._offered_us = self.next_us

    def places(self, now: int, most: int) -> int:
        return _starts(self.next_us, self.interval_us, now, most)

    def offer(self, step: LockedStep, wanted: int, now: int) -> int:
        interval = step.plan.options.interval_us
        count = _starts(self._offered_us, interval, now, wanted)
        self._offered_us += count * interval
        return count

    def spend(self, step: LockedStep, count: int) -> None:
        self.interval_us = step.plan.options.interval_us
        self.next_us += count * self.interval_us

    def next_turn_us(self, promised: int) -> int:
        return self.next_us + promised * self.interval_us


def _starts(first_us: int, interval_us: int, now: int, most: int) -> int:
    """How many of `most` starts are due by now. A key with no rate, which only `hold` closes, has no interval."""
    if first_us > now:
        return 0
    return min(most, (now - first_us) // interval_us + 1) if interval_us else most


def hold(changes: Changes, key: str, until_us: int) -> None:
    """Start nothing under `key` before then. Call it before the transaction locks any gate."""
    sql = f"UPDATE {RATES} SET next_us = :until WHERE id = :key AND next_us < :until"
    changes.session.defer(sql, key=key, until=until_us)

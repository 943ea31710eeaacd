"""Rate limits: one row for each key, shared by all workers and runs."""

from collections.abc import Collection
from dataclasses import dataclass

from django_queuety.engine.changes import Changes
from django_queuety.engine.rows import RATES, StepRow
from django_queuety.units import SECOND

_SLACK_US = 10_000  # How late a worker may come for a turn without slowing the pace.
_CONTENDED_US = 3_000
_LINE_US = 10 * SECOND  # So that turns held by cancelled runs never idle a key for long.

_LOCK = f"SELECT id, next_us, line_us FROM {RATES} WHERE id IN :keys FOR NO KEY UPDATE SKIP LOCKED"
_CREATE = (
    f"INSERT INTO {RATES} (id, next_us, line_us) SELECT :key, 0, 0"
    f" WHERE NOT EXISTS (SELECT 1 FROM {RATES} WHERE id = :key) ON CONFLICT DO NOTHING"
)


@dataclass(slots=True)
class _Bucket:
    next_us: int
    line_us: int
    offered_us: int = 0  # Where `next_us` would stand if every offer were taken up.


class Rates:
    """The keys of the steps that one transaction may claim from."""

    def __init__(self, changes: Changes, steps: Collection[StepRow]) -> None:
        self._changes = changes
        self._buckets: dict[str, _Bucket] = {}
        keys = {key for step in steps if (key := step.plan.rate_key)}
        self._lock(keys)
        if new := keys - self._buckets.keys():
            for key in sorted(new):
                changes.session.defer(_CREATE, key=key)
            self._lock(new)

    def _lock(self, keys: set[str]) -> None:
        now = self._changes.now
        for key, next_us, line_us in self._changes.session.query(_LOCK, keys=list(keys)) if keys else ():
            # A key that was idle has nothing to catch up on.
            next_us = now if next_us < now - SECOND // 10 else max(next_us, now - _SLACK_US)
            self._buckets[key] = _Bucket(next_us, line_us, next_us)

    def offer(self, step: StepRow, wanted: int) -> int:
        """How many of `wanted` starts the step's rate allows now."""
        if step.plan.rate_key is None:
            return wanted
        bucket, interval = self._buckets.get(step.plan.rate_key), step.plan.options.interval_us
        if bucket is None or bucket.offered_us > self._changes.now:
            return 0
        count = min(wanted, (self._changes.now - bucket.offered_us) // interval + 1) if interval else wanted
        bucket.offered_us += count * interval
        return count

    def spend(self, step: StepRow, count: int) -> None:
        if step.plan.rate_key is not None:
            self._buckets[step.plan.rate_key].next_us += count * step.plan.options.interval_us

    def queue_up(self, step: StepRow) -> None:
        """If the key has no start left for now, give the step the next free turn, so that only it wakes then."""
        if step.plan.rate_key is None:
            return
        bucket, interval = self._buckets.get(step.plan.rate_key), step.plan.options.interval_us
        if bucket is None:
            step.not_before_us = self._changes.now + _CONTENDED_US
        elif bucket.next_us > self._changes.now:
            step.not_before_us = min(max(bucket.line_us, bucket.next_us), bucket.next_us + max(_LINE_US, interval))
            bucket.line_us = step.not_before_us + interval

    def write(self) -> None:
        if self._buckets:
            values = [(key, bucket.next_us, bucket.line_us) for key, bucket in self._buckets.items()]
            self._changes.session.update(RATES, ("id", "next_us", "line_us"), values)


def hold(changes: Changes, key: str, until_us: int) -> None:
    """Start nothing under `key` before then."""
    sql = f"UPDATE {RATES} SET next_us = :until WHERE id = :key AND next_us < :until"
    changes.session.defer(sql, key=key, until=until_us)

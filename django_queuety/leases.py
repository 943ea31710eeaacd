"""Which worker holds which branches of a step.

Each claim adds a lease under a new random token. A result counts only while its branch is in that lease. So the
step's row alone fences late results, also after a flush or a restore has handed out the same ids again, and it names
the jobs of a dead worker without a search.

Stored as JSON: `{token: [worker id, [first, stop, first, stop, ...]]}`.
"""

import json
import secrets
from collections.abc import Collection

NOBODY = -1  # The worker of a lease whose branches are parked.

_load = json.JSONDecoder().raw_decode


def new_token() -> int:
    return secrets.randbits(62)


class Leases:
    def __init__(self, text: str | None) -> None:
        self.unreadable = False
        self._workers: dict[int, int] = {}
        self._bounds: dict[int, list[int]] = {}
        # Only the leases that someone asks about are turned into sets.
        self._opened: dict[int, set[int]] = {}
        if text:
            self._read(text)

    def _read(self, text: str) -> None:
        try:
            stored, _ = _load(text)
            for token, (worker, bounds) in stored.items():
                self._workers[int(token)], self._bounds[int(token)] = worker, bounds
        except (ValueError, TypeError, AttributeError):
            self.unreadable, self._workers = True, {}

    def __bool__(self) -> bool:
        return bool(self._workers and self.owners())

    def owners(self) -> dict[int, int]:
        """The worker of each token."""
        return {token: worker for token, worker in self._workers.items() if self._opened.get(token, True)}

    def held(self, token: int) -> set[int]:
        """The indexes under `token`. Removing one from the set releases it."""
        if token not in self._opened:
            self._opened[token] = set().union(*to_ranges(self._bounds.get(token, [])))
        return self._opened[token]

    def all_held(self) -> set[int]:
        return set().union(*map(self.held, self._workers))

    def add(self, token: int, worker: int, indexes: Collection[int]) -> None:
        self._workers[token] = worker
        self._opened[token] = set(indexes)

    def dump(self) -> str:
        live = [
            f'"{token}":[{worker},{to_bounds(self._opened[token]) if token in self._opened else self._bounds[token]}]'
            for token, worker in self.owners().items()
        ]
        return "{" + ",".join(live) + "}" if live else ""


def to_bounds(indexes: set[int]) -> list[int]:
    """The first of each run of indexes, and the one after its last."""
    first, last = min(indexes), max(indexes)
    if last - first + 1 == len(indexes):
        return [first, last + 1]
    # A run of indexes starts or stops wherever the set differs from itself moved up by one.
    return sorted(indexes ^ {index + 1 for index in indexes})


def to_ranges(bounds: list[int]) -> list[range]:
    return list(map(range, bounds[::2], bounds[1::2]))

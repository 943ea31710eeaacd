"""Which worker holds which branches of a step.

Each claim adds a lease under a new token. A result counts only while its branch is in that lease, so
the step's row alone fences late results, and names the jobs of a dead worker without a search.
Stored as JSON: `{token: [worker id, [first, stop, first, stop, ...]]}`.
"""

import json
from collections.abc import Collection
from typing import Any

_load = json.JSONDecoder().raw_decode


class Leases:
    def __init__(self, text: str) -> None:
        self._stored: dict[int, Any] = {int(token): lease for token, lease in _load(text)[0].items()} if text else {}
        self._opened: dict[int, set[int]] = {}

    def owners(self) -> dict[int, int]:
        """The worker of each token."""
        return {token: worker for token, (worker, _) in self._stored.items() if self._opened.get(token, True)}

    def held(self, token: int) -> set[int]:
        """The indexes under `token`. Removing one from the set releases it."""
        if token not in self._opened:
            bounds = self._stored[token][1] if token in self._stored else []
            self._opened[token] = set().union(*map(range, bounds[::2], bounds[1::2]))
        return self._opened[token]

    def add(self, token: int, worker: int, indexes: Collection[int]) -> None:
        self._stored[token] = [worker, []]
        self._opened[token] = set(indexes)

    def dump(self) -> str:
        live = [
            f'"{token}":[{worker},{_bounds(self._opened[token]) if token in self._opened else self._stored[token][1]}]'
            for token, worker in self.owners().items()
        ]
        return "{" + ",".join(live) + "}" if live else ""


def _bounds(indexes: set[int]) -> list[int]:
    first, last = min(indexes), max(indexes)
    if last - first + 1 == len(indexes):
        return [first, last + 1]
    # A run of indexes starts or stops wherever the set differs from itself moved up by one.
    return sorted(indexes ^ {index + 1 for index in indexes})

"""A running job that keeps its neighbours from running. A worker notices it, and its heartbeat tells the admin."""

import json
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from django_queuety import job_ids
from django_queuety.text import printable


class Blocked(StrEnum):
    LOOP = "loop"  # An async handler does not await, so no other async job of its process runs.
    PROCESS = "process"  # Something holds the GIL, so nothing else in its process runs.


class Blocker(NamedTuple):
    run_id: int
    step_id: int
    step_name: str
    index: int  # type: ignore[assignment]  # It hides tuple.index, which nobody needs.
    handler: str
    pid: int
    blocks: Blocked
    since_us: int  # On its worker's `units.monotonic_us`.
    certain: bool  # False if it is one of several that were running when their process stopped answering.

    @property
    def job_id(self) -> int:
        return job_ids.first_of(self.step_id) + self.index

    def __str__(self) -> str:
        return printable(f"run {self.run_id}, step {self.step_name}, branch {self.index} ({self.handler})")


def dump(blockers: Iterable[Blocker]) -> str:
    entries = [blocker._asdict() for blocker in blockers]
    return json.dumps(entries) if entries else ""


def load(text: str) -> list[Blocker]:
    return [Blocker(**entry) for entry in json.loads(text or "[]")]

"""Noticing that a job keeps its neighbours from running, and saying which job it is."""

from enum import StrEnum
from typing import NamedTuple


class Blocked(StrEnum):
    LOOP = "loop"  # An async handler does not await, so no other async job of its process runs.
    PROCESS = "process"  # Something holds the GIL, so nothing else in its process runs.


class Blocker(NamedTuple):
    """A running job that keeps others from running."""

    run_id: int
    step_id: int
    step_name: str
    index: int  # type: ignore[assignment]  # It hides tuple.index, which nobody needs.
    handler: str
    pid: int
    blocks: Blocked
    since_us: int  # On the clock of `units.monotonic_us`.
    certain: bool  # False if it is one of several that were running when their process stopped answering.

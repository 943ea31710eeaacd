"""Reading a state, with the aggregates whose results are in job rows."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from asgiref.sync import sync_to_async
from django.utils.asyncio import async_unsafe

from django_queuety import codec, db, job_ids, kinds
from django_queuety.codec import Entries, aggregates
from django_queuety.codec.aggregates import BranchResult
from django_queuety.codec.reading import READERS
from django_queuety.exceptions import QueuetyError
from django_queuety.models.job import Job
from django_queuety.models.step import Step

_PAGE_ROWS = 10_000
_PAGE_BYTES = 2 * 1024 * 1024

# Their rows have the fields of `BranchResult` and `BranchFailure`.
_JOBS = f"FROM {Job._meta.db_table} WHERE id >= :first AND id < :stop"
RESULTS = f"SELECT id, stored_item, stored_output {_JOBS} AND status = 'succeeded' ORDER BY id"
FAILURES = f"SELECT id, stored_item, error_type, error_message {_JOBS} AND cause IS NOT NULL ORDER BY id"


@dataclass(frozen=True, eq=False, repr=False)
class Stream(codec.LazyList):
    """A step's results or failures, read from the database a page at a time on every pass."""

    _step_id: int
    _failed: bool
    _length: int
    _rows: int  # Its entries are among this many first branches.
    _page: int
    _final: bool

    def __len__(self) -> int:
        return self._length

    @async_unsafe("Streamed results are read from the database. In async code, use `async for`.")
    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._pages())

    async def __aiter__(self) -> AsyncIterator[Any]:
        pages = self._pages()
        while page := await sync_to_async(lambda: next(pages, None))():
            for entry in page:
                yield entry

    def __getitem__(self, where: Any) -> Any:
        """It reads from the start, so iterate instead of indexing in a loop."""
        wanted = range(self._length)[where]
        if isinstance(wanted, int):
            return next(islice(self, wanted, None))
        found = [entry for n, entry in enumerate(islice(self, max(wanted, default=-1) + 1)) if n in wanted]
        return found if wanted.step > 0 else found[::-1]

    def __reversed__(self) -> Iterator[Any]:
        yield from list(self)[::-1]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Stream) and vars(self) == vars(other):
            return True
        if not isinstance(other, list | Stream):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=False))

    def __repr__(self) -> str:
        return f"<{self._length:,} streamed {'failures' if self._failed else 'results'}>"

    def _pages(self) -> Iterator[list[Any]]:
        sql = FAILURES if self._failed else RESULTS
        to_text = aggregates.write_failures if self._failed else aggregates.write_results
        base, left = job_ids.first_of(self._step_id), self._length
        for first in range(base, base + self._rows, self._page):
            if not left:
                return
            if rows := db.borrow().query(sql, first=first, stop=min(first + self._page, base + self._rows))[:left]:
                left -= len(rows)
                yield codec.decode(f"[{to_text(rows)}]")
        if left and self._final:
            raise QueuetyError("The run was deleted while its results were being read.")


def _build(step: Step) -> dict[str, Any]:
    winner = []
    if step.winner_index is not None:
        first = step.job_id(step.winner_index)
        winner = [BranchResult(*row) for row in db.borrow().query(RESULTS, first=first, stop=first + 1)]
    aggregate: dict[str, Any] = codec.decode(aggregates.write(step, winner))
    page = max(1, min(_PAGE_ROWS, _PAGE_BYTES * (step.succeeded + step.failed) // (step.result_bytes + 1)))
    for key, count, is_failures in (("results", "succeeded", False), ("failures", "failed", True)):
        stream = Stream(step.pk, is_failures, aggregate[count], step.expanded, page, step.settled)
        aggregate[key] = stream if step.streams else list(stream)
        aggregate[count] = len(aggregate[key])  # A running step moves on while it is read.
    return aggregate


def _read_reference(step_id: int) -> dict[str, Any]:
    for step in Step.every.filter(pk=step_id).order_by():
        return _build(step)
    raise QueuetyError("The run was deleted, and its results with it.")


# The codec has no database. A reference may be a state's entry, or part of what a child run gives back.
READERS["aggregate"] = _read_reference


def decode_state(entries: Entries) -> dict[Any, Any]:
    return {codec.decode(key): codec.decode(value) for key, value in entries.items()}


def aggregate_so_far(run_id: int, number: int) -> dict[str, Any]:
    """What that step of the run would add to the state if it settled now. Most kinds add nothing."""
    steps = Step.every.filter(workflow=run_id, number=number)
    return {step.result_key: _build(step) for step in steps if kinds.named(step.kind).aggregates}

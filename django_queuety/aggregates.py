"""The aggregate of a fan-out.

Results live in job rows. A small aggregate is also written into the state when its step settles;
a large or streamed one is stored there as a reference to the step, and built when the state is read.
"""

from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from asgiref.sync import sync_to_async
from django.utils.asyncio import async_unsafe

from django_queuety import codec, db
from django_queuety.codec import Entries
from django_queuety.db.session import Row
from django_queuety.exceptions import QueuetyError
from django_queuety.vocabulary import JOB_STRIDE, StepStatus

_REFERENCE = '{"$":"aggregate","v":'
_PAGE_ROWS = 10_000
_PAGE_BYTES = 2 * 1024 * 1024

_JOBS = "FROM django_queuety_job WHERE id >= :first AND id < :stop"
RESULTS = f"SELECT id, stored_item, stored_output {_JOBS} AND status = 'succeeded' ORDER BY id"
FAILURES = f"SELECT id, stored_item, error_type, error_message {_JOBS} AND cause IS NOT NULL ORDER BY id"
_STEP = (
    "SELECT id, mode, quorum, total, succeeded, failed, status, winner_index, expanded, result_bytes, streams,"
    " result_key FROM django_queuety_step WHERE "
)


def reference(step_id: int) -> str:
    return f"{_REFERENCE}{step_id}}}"


def is_reference(value: str) -> bool:
    return value.startswith(_REFERENCE)


def is_aggregate(value: str) -> bool:
    """Whether a state entry holds an aggregate, by reference or as `write` wrote it."""
    return value.startswith((_REFERENCE, '{"mode":"'))


def _results(rows: Iterable[Row]) -> str:
    entries = [f'{{"index":{id % JOB_STRIDE},"item":{item},"output":{out},"job_id":{id}}}' for id, item, out in rows]
    return ",".join(entries)


def _failures(rows: Iterable[Row]) -> str:
    return ",".join(
        f'{{"index":{id % JOB_STRIDE},"item":{item},"error_type":{quote(kind)},'
        f'"error_message":{quote(message)},"job_id":{id}}}'
        for id, item, kind, message in rows
    )


def write(
    mode: str,
    quorum: int | None,
    counts: tuple[int, int, int],
    *,
    settled: bool,
    winner: Iterable[Row],
    results: Iterable[Row] = (),
    failures: Iterable[Row] = (),
) -> str:
    """An aggregate as stored text, from rows of RESULTS and FAILURES. `counts` are total, succeeded and failed."""
    return (
        f'{{"mode":"{mode}","quorum":{quorum or "null"},"total":{counts[0]},"succeeded":{counts[1]},'
        f'"failed":{counts[2]},"settled":{"true" if settled else "false"},"winner":{_results(winner) or "null"},'
        f'"results":[{_results(results)}],"failures":[{_failures(failures)}]}}'
    )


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
        sql, to_text = (FAILURES, _failures) if self._failed else (RESULTS, _results)
        base, left = self._step_id * JOB_STRIDE, self._length
        for first in range(base, base + self._rows, self._page):
            if not left:
                return
            if rows := db.borrow().query(sql, first=first, stop=min(first + self._page, base + self._rows))[:left]:
                left -= len(rows)
                yield codec.decode(f"[{to_text(rows)}]")
        if left and self._final:
            raise QueuetyError("The run was deleted while its results were being read.")


def _build(step: Row) -> dict[str, Any]:
    step_id, mode, quorum, total, succeeded, failed, status, winner_index, expanded, size, streams, _ = step
    winner = []
    if winner_index is not None:
        first = step_id * JOB_STRIDE + winner_index
        winner = db.borrow().query(RESULTS, first=first, stop=first + 1)
    settled = status == StepStatus.SUCCEEDED
    aggregate: dict[str, Any] = codec.decode(
        write(mode, quorum, (total, succeeded, failed), settled=settled, winner=winner)
    )
    page = max(1, min(_PAGE_ROWS, _PAGE_BYTES * (succeeded + failed) // (size + 1)))
    for key, count, is_failures in (("results", "succeeded", False), ("failures", "failed", True)):
        stream = Stream(step_id, is_failures, aggregate[count], expanded, page, settled)
        aggregate[key] = stream if streams else list(stream)
        aggregate[count] = len(aggregate[key])  # A running step moves on while it is read.
    return aggregate


def decode(value: str) -> Any:
    """A state entry's value."""
    if not is_reference(value):
        return codec.decode(value)
    for step in db.borrow().query(_STEP + "id = :id", id=int(value[len(_REFERENCE) : -1])):
        return _build(step)
    raise QueuetyError("The run was deleted, and its results with it.")


def decode_state(entries: Entries, current: tuple[int, int] | None = None) -> dict[Any, Any]:
    """`current`, a run's id and a step's number, adds that step's aggregate so far if it is a fan-out."""
    state = {codec.decode(key): decode(value) for key, value in entries.items()}
    if current:
        where = "workflow_id = :run AND number = :number AND kind = 'for_each'"
        for step in db.borrow().query(_STEP + where, run=current[0], number=current[1]):
            state[step[-1]] = _build(step)
    return state

"""The stored form of a fan-out's aggregate.

Results live in job rows. A small aggregate is also copied into the state when its step settles. A large or streamed
one is stored there as a reference to the step, and `models.results` builds it when the state is read.
"""

from collections.abc import Iterable
from json.encoder import encode_basestring_ascii as quote
from typing import TYPE_CHECKING, NamedTuple

from django_queuety.job_ids import index_of

if TYPE_CHECKING:
    from django_queuety.models import Step

_REFERENCE = '{"$":"aggregate","v":'


class BranchResult(NamedTuple):
    job_id: int
    item: str  # This and the next are as they are stored.
    output: str


class BranchFailure(NamedTuple):
    job_id: int
    item: str  # As it is stored.
    error_type: str
    message: str


def reference(step_id: int) -> str:
    return f"{_REFERENCE}{step_id}}}"


def is_reference(value: str) -> bool:
    return value.startswith(_REFERENCE)


def is_aggregate(value: str) -> bool:
    """Whether a state entry holds an aggregate, by reference or as `write` wrote it."""
    return value.startswith((_REFERENCE, '{"mode":"'))


def write(
    step: "Step",
    winner: Iterable[BranchResult],
    results: Iterable[BranchResult] = (),
    failures: Iterable[BranchFailure] = (),
) -> str:
    """`winner` has one result or none."""
    return (
        f'{{"mode":"{step.mode}","quorum":{step.quorum or "null"},"total":{step.total},"succeeded":{step.succeeded},'
        f'"failed":{step.failed},"settled":{"true" if step.settled else "false"},'
        f'"winner":{write_results(winner) or "null"},'
        f'"results":[{write_results(results)}],"failures":[{write_failures(failures)}]}}'
    )


def write_results(results: Iterable[tuple[int, str, str]]) -> str:
    """It also takes plain rows with the fields of `BranchResult`, since there may be a million."""
    entries = [
        f'{{"index":{index_of(job_id)},"item":{item},"output":{output},"job_id":{job_id}}}'
        for job_id, item, output in results
    ]
    return ",".join(entries)


def write_failures(failures: Iterable[tuple[int, str, str, str]]) -> str:
    """It also takes plain rows with the fields of `BranchFailure`."""
    return ",".join(
        f'{{"index":{index_of(job_id)},"item":{item},"error_type":{quote(error_type)},'
        f'"error_message":{quote(message)},"job_id":{job_id}}}'
        for job_id, item, error_type, message in failures
    )

"""Finding the job that kills its whole worker, among those that were lost with it.

Nobody sees which job was to blame, and a process of its own would not tell. So every job of a silent worker gains
suspicion, and a worker that comes back clears its own. The more suspicion a job has, the fewer other suspects may
share its worker, until it is the only one there. The innocent then finish, and the culprit dies alone.
"""

from collections.abc import Collection, Iterable

from django_queuety.db import Session
from django_queuety.engine.messages import LeaseKey
from django_queuety.store.tables import JOBS

_ACQUIT = (
    f"UPDATE {JOBS} SET suspicion = suspicion - 1 WHERE id IN"
    f" (SELECT id FROM {JOBS} WHERE id IN :ids AND suspicion > 0 FOR NO KEY UPDATE SKIP LOCKED)"
)


def company_allowed(suspicion: int | None) -> int | None:
    """How many suspects a worker may hold while it holds this job. None if the job is no suspect.

    It falls in steps, so that two unlucky deploys do not make hundreds of long jobs run one at a time.
    """
    if suspicion is None or suspicion < 2:
        return None
    return {2: 32, 3: 8}.get(suspicion, 1)


class Suspects:
    """The suspects that one worker holds. Each has a lease of its own."""

    def __init__(self, held: dict[LeaseKey, int] | None = None) -> None:
        self._held = held or {}  # With the company that each allows.

    def without(self, ended: Collection[LeaseKey]) -> "Suspects":
        """A copy, for a transaction that may yet roll back."""
        return Suspects({key: company for key, company in self._held.items() if key not in ended})

    def admits(self, company: int) -> bool:
        return len(self._held) < min([company, *self._held.values()])

    def add(self, key: LeaseKey, company: int) -> None:
        self._held[key] = company


def acquit(session: Session, job_ids: Iterable[int]) -> None:
    """These jobs' worker was taken for dead and has come back, so they did not kill it."""
    with session.transaction():
        session.defer(_ACQUIT, ids=list(job_ids))

"""The entries that one transaction posts to other runs. Posting takes no lock of theirs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from django_queuety.db import Session
from django_queuety.db.table import Batch, Row
from django_queuety.store.rows import LockedStep
from django_queuety.store.tables import INBOX, RUNS
from django_queuety.vocabulary import Verb


class Entry(NamedTuple):
    """A row of `models.InboxEntry`, without its id."""

    workflow_id: int
    verb: str
    job_id: int | None
    token: int | None
    size: int
    sent_us: int
    body: str


_TO_CHILDREN = (
    f"INSERT INTO {INBOX} (workflow_id, verb, size, sent_us, body)"
    f" SELECT id, :verb, 0, :now, '' FROM {RUNS} WHERE parent_job_id IN :jobs"
)
# The status is no plain column here, so that the planner follows the branches and not every failed run.
_FAILED_CHILDREN = (
    f"SELECT id, CAST(:verb AS text) FROM {RUNS}"
    " WHERE parent_job_id >= :first AND parent_job_id < :stop AND status || '' = 'failed'"
)


class Outbox:
    def __init__(self, session: Session, now: int) -> None:
        self._session = session
        self._now = now
        self._entries: list[Row] = []
        self._to_children: defaultdict[str, list[int]] = defaultdict(list)  # The ids of their branches, by verb.
        self._to_failed_children: list[Row] = []

    def post(
        self,
        run_id: int,
        verb: Verb,
        job_id: int | None = None,
        token: int | None = None,
        body: str = "",
        size: int = 0,
    ) -> None:
        self._entries.append(Entry(run_id, verb.value, job_id, token, size or len(body), self._now, body))

    def post_to_children(self, step: LockedStep, indexes: Iterable[int], verb: Verb) -> None:
        """To the current child of each of these branches."""
        self._to_children[verb.value] += map(step.job_id, indexes)

    def post_to_failed_children(self, step: LockedStep, verb: Verb) -> None:
        if step.failed:
            self._to_failed_children.append((step.job_id(0), step.job_id(step.next_index), verb.value))

    def write(self) -> bool:
        """Returns whether anything was posted."""
        session = self._session
        for run_id, verb in session.query_each(_FAILED_CHILDREN, ("first", "stop", "verb"), self._to_failed_children):
            self.post(run_id, Verb(verb))
        for verb, jobs in self._to_children.items():
            session.defer(_TO_CHILDREN, verb=verb, now=self._now, jobs=jobs)
        if self._entries:
            session.insert(Batch(INBOX, Entry._fields, self._entries))
        return bool(self._entries or self._to_children)

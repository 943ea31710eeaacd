"""Reading the inbox, as one more source of work for a tick.

Whoever has word for a run posts an entry and takes no lock of that run. So nobody ever waits for a second run's lock.
A tick locks the runs that it can, and acts on their entries in the order in which they were posted.
"""

from collections import defaultdict
from collections.abc import Collection

from django_queuety import job_ids
from django_queuety.engine import children, orders
from django_queuety.engine.messages import LeaseKey, Reports
from django_queuety.engine.record import record
from django_queuety.engine.setbacks import Setback
from django_queuety.store.changes import Changes
from django_queuety.store.inbox import Entry
from django_queuety.store.rows import LOCKED_COLUMNS
from django_queuety.store.tables import INBOX, RUNS, STEPS, STEPS_WITH_RUNS
from django_queuety.vocabulary import Verb

_MOST_ENTRIES = 200
_ANSWERS = (Verb.SUCCEEDED, Verb.FAILED, Verb.REPLACE)

_OF_STEPS = f"i.workflow_id IN (SELECT workflow_id FROM {STEPS} WHERE id IN :steps)"
_LOCK = (
    f"SELECT i.id, i.workflow_id, i.size FROM {INBOX} i JOIN {RUNS} w ON w.id BETWEEN i.workflow_id AND i.workflow_id"
    f" WHERE {{which}} ORDER BY i.id LIMIT {_MOST_ENTRIES} FOR NO KEY UPDATE OF w SKIP LOCKED"
)
# Asked again under the locks. The first query may have skipped a run's older entries, while another tick had the run.
_READ = f"SELECT id, {INBOX.columns(Entry._fields)} FROM {INBOX} WHERE id <= :last AND workflow_id IN :runs"
_CURRENT_STEPS = (
    f"SELECT {LOCKED_COLUMNS} FROM {RUNS} w JOIN {STEPS} s ON s.workflow_id BETWEEN w.id AND w.id"
    " AND s.number = w.current_number WHERE w.id IN :runs"
)
_STEPS = f"SELECT {LOCKED_COLUMNS} FROM {STEPS_WITH_RUNS} WHERE s.id IN :steps AND s.workflow_id + 0 IN :runs"
# An entry can be posted while its run is being deleted.
_DROP_ORPHANS = (
    f"DELETE FROM {INBOX} WHERE id IN (SELECT id FROM {INBOX} ORDER BY id LIMIT {_MOST_ENTRIES})"
    f" AND (SELECT w.visits FROM {RUNS} w WHERE w.id = {INBOX}.workflow_id) IS NULL"
)


def collect(changes: Changes, avoided: Collection[int], only: Collection[int] | None) -> list[Entry]:
    """Take the oldest entries whose runs can be locked, with the steps that they concern.

    `avoided` and `only` are steps, and stand for their runs.
    """
    session = changes.session
    which = _OF_STEPS if only is not None else f"NOT {_OF_STEPS}" if avoided else "true"
    last, runs = 0, set[int]()
    for entry_id, run_id, size in session.query(_LOCK.format(which=which), steps=list(only or avoided)):
        if not changes.has_room_for(size) and runs:
            break
        last = entry_id
        runs.add(run_id)
    if not runs:
        session.defer(_DROP_ORPHANS)
        return []

    # The runs are locked, and that covers their steps.
    current = session.ask(_CURRENT_STEPS, runs=list(runs))
    found = {
        entry_id: Entry(*columns) for entry_id, *columns in sorted(session.query(_READ, last=last, runs=list(runs)))
    }
    answered = {job_ids.step_of(entry.job_id or 0) for entry in found.values() if entry.verb in _ANSWERS}
    held = {step.workflow_id for step in changes.take(current.rows) if step.number == step.run.current_number}
    if others := list(answered - changes.steps.keys()):
        changes.take(session.query(_STEPS, steps=others, runs=list(held)))
    # A run whose state did not fit in this transaction keeps its entries.
    taken = {entry_id: entry for entry_id, entry in found.items() if entry.workflow_id in held}
    session.defer(f"DELETE FROM {INBOX} WHERE id IN :ids", ids=list(taken))
    return list(taken.values())


def act_on(changes: Changes, entries: list[Entry]) -> list[Setback]:
    """Answers are outcomes, and come first, so that an order to stop loses no result that was already there."""
    reports: Reports = defaultdict(list)
    for entry in entries:
        if entry.verb in _ANSWERS and entry.job_id is not None and entry.token is not None:
            step = changes.steps.get(job_ids.step_of(entry.job_id))
            if step and (outcome := children.read_answer(changes, step, entry)):
                reports[LeaseKey(step.id, entry.token)].append(outcome)
    setbacks = record(changes, reports)
    changes.jobs.write()  # An order may change these jobs again.
    orders.obey(changes, [entry for entry in entries if entry.verb not in (*_ANSWERS, Verb.LOOK)])
    changes.jobs.write()
    return setbacks

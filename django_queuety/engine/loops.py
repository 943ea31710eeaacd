"""Keeping a loop from storing its state over and over.

A job whose dict is merged stores each entry that it changed, whole. In a loop that adds to a list, that is the whole
list at every turn. So a run that has looped keeps such outputs, if they are large, only for its latest visits.
A step that has an undo keeps them all, because the undo is given them.
"""

from django_queuety import job_ids, kinds
from django_queuety.kinds import Output, Role
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LockedStep
from django_queuety.store.tables import STEPS

_LEAST_VISITS_KEPT = 5
_LARGE_BYTES = 1024

# A step's number is never below its visit minus 1, so the index on numbers skips the older ones.
_LARGE_STEPS = (
    f"SELECT id, kind, expanded FROM {STEPS} WHERE workflow_id = :run AND number >= :after"
    f" AND visit > :after AND visit <= :last AND result_bytes > {_LARGE_BYTES} AND undo_mark IS NULL"
)


def forget_old_outputs(changes: Changes, new_steps: list[LockedStep]) -> None:
    """Each time a run has made another window of visits, clear the window before that one."""
    windows = []
    for step in new_steps:
        # A run that has visited no step twice never fills a window and starts another.
        size = max(_LEAST_VISITS_KEPT, len(step.run.contents.plan.steps))
        ended = step.visit - 1
        if step.plan.kind.role is Role.VISIT and ended > size and ended % size == 0:
            windows.append((step.workflow_id, ended - 2 * size, ended - size))
    for step_id, kind, rows in changes.session.query_each(_LARGE_STEPS, ("run", "after", "last"), windows):
        if kinds.named(kind).output is Output.UPDATE:
            first = job_ids.first_of(step_id)
            changes.jobs.update_all(range(first, first + rows), stored_output=None)

"""Running a handler in the transaction that records its success."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext

from django.db import transaction

from django_queuety import db
from django_queuety.engine.stamp import stamp
from django_queuety.runner.failures import CommitRefused, describe, for_log
from django_queuety.runner.job import RunningJob

logger = logging.getLogger("django_queuety")

# Where there is one write lock, threads queue here rather than in the database's sleep-and-retry loop.
_only_writer = threading.RLock()


def run_atomically(job: RunningJob, call: Callable[[], str]) -> str:
    session, assignment = db.borrow(), job.lease.work.assignment
    committed: list[bool] = []
    try:
        with _only_writer if session.single_writer else nullcontext(), session.transaction():
            session.flush()
            transaction.on_commit(lambda: committed.append(True), session.connection.alias)
            output = call()
            if session.connection.needs_rollback:
                raise transaction.TransactionManagementError(
                    "The handler returned, but its transaction was marked for rollback. "
                    "Catch a database error outside an inner atomic() block."
                )
            if job.cancelled or not stamp(
                session, assignment.step_id, job.index, job.lease.token, output, assignment.plan.needed
            ):
                raise CommitRefused("Its writes were rolled back: the step was locked, or had moved on without it.")
    except BaseException as error:
        if not committed:
            raise
        trace = for_log(describe(error))
        logger.error("An on_commit callback of %s raised. The job has succeeded.%s", job.plan.path, trace)
    return output

"""Running a handler in the transaction that records its success."""

import threading
from collections.abc import Callable
from contextlib import nullcontext

from django.db import transaction

from django_queuety import compat, db
from django_queuety.engine.stamp import stamp
from django_queuety.runner.cleanup import end_sync_calls
from django_queuety.runner.connections import JobConnections, Loan, left_open
from django_queuety.runner.failures import CommitRefused, log_exception
from django_queuety.runner.job import RunningJob

# Where there is one write lock, threads queue here rather than in the database's sleep-and-retry loop.
_only_writer = threading.RLock()


def run_atomically(job: RunningJob, own: JobConnections, call: Callable[[], str]) -> str:
    session, assignment = db.borrow(), job.lease.work.assignment
    wrapper = session.connection
    committed: list[bool] = []
    if not wrapper.settings_dict["AUTOCOMMIT"] and not wrapper.in_atomic_block:
        wrapper.rollback()  # Reading the handler's arguments may have begun a transaction.
        wrapper.set_autocommit(True)  # Otherwise atomic() leaves the commit to its caller.
    try:
        with _only_writer if session.single_writer else nullcontext(), session.transaction():
            session.flush()
            transaction.on_commit(lambda: committed.append(True), wrapper.alias)
            loan = own.loans[wrapper.alias]
            output = _call_in_transaction(job, own, loan, call)
            seats = assignment.plan.needed
            if job.cancelled or not stamp(
                session, assignment.step_id, job.index, job.lease.token, output, seats, loan.engine_settings()
            ):
                raise CommitRefused("Its writes were rolled back: the step was locked, or had moved on without it.")
    except BaseException as error:
        if not committed:
            raise
        log_exception(error, "An on_commit callback of %s raised. The job has succeeded.", job.plan.path)
    return output


def _call_in_transaction(job: RunningJob, own: JobConnections, loan: Loan, call: Callable[[], str]) -> str:
    """Raise unless committing would now commit everything that the handler has written."""
    wrapper = loan.wrapper
    depth, ended = len(compat.savepoints(wrapper)), loan.transactions_ended()
    output = call()
    if wrapper.needs_rollback:
        raise transaction.TransactionManagementError(
            "The handler returned, but its transaction was marked for rollback. "
            "Catch a database error outside an inner atomic() block."
        )
    if loan.transactions_ended() != ended:
        raise transaction.TransactionManagementError(
            "The handler committed or rolled back the transaction that atomic=True had opened for it. "
            "To undo a part of its writes, use an inner atomic() block."
        )
    if len(compat.savepoints(wrapper)) > depth:
        raise left_open(wrapper.alias)
    end_sync_calls(job)
    others = (alias for alias, other in own.loans.items() if other is not loan and other.is_unfinished())
    if alias := job.left_open or next(others, None):
        raise left_open(alias)
    return output

"""Running a handler in the transaction that records its success."""

import threading
from collections.abc import Callable
from contextlib import nullcontext

from django.db import Error, transaction

from django_queuety import compat, db
from django_queuety.engine.stamp import stamp
from django_queuety.runner.cleanup import end_sync_calls
from django_queuety.runner.connections import JobConnections, Loan, closed_by_hand, ended_by_hand, left_open
from django_queuety.runner.failures import CommitRefused, log_exception
from django_queuety.runner.job import RunningJob

# Where there is one write lock, threads queue here rather than in the database's sleep-and-retry loop.
_only_writer = threading.RLock()
# PostgreSQL's codes for a transaction in which the job's success cannot be written.
_ABORTED = "25P02"
_READ_ONLY = "25006"


class _HandlerRaised(Exception):
    """It carries an exception through context managers. They assign to it, which a frozen dataclass refuses."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def run_atomically(job: RunningJob, own: JobConnections, call: Callable[[], str]) -> str:
    try:
        return _commit(job, own, call)
    except _HandlerRaised as carrier:
        raised = carrier.error
    except Error as error:
        code = getattr(error.__cause__, "sqlstate", None)
        if code == _ABORTED:
            raise _marked_for_rollback() from error
        # A database that is itself read-only is not the handler's doing.
        if code == _READ_ONLY and db.borrow().query("SELECT current_setting('transaction_read_only')") == [("off",)]:
            raise transaction.TransactionManagementError(
                "The handler made its transaction read-only, but atomic=True records the job's success in it. "
                "A handler that only reads does not need atomic=True."
            ) from error
        raise
    raise raised  # Outside the `except`, it keeps its own context.


def _commit(job: RunningJob, own: JobConnections, call: Callable[[], str]) -> str:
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
    with loan.watching_transaction():
        try:
            output = call()
        except BaseException as error:
            if wrapper.closed_in_transaction and issubclass(type(error), Error):
                raise closed_by_hand() from error
            raise _HandlerRaised(error) from error
    if wrapper.closed_in_transaction:
        raise closed_by_hand()
    if wrapper.needs_rollback:
        raise _marked_for_rollback()
    if loan.transactions_ended() != ended:
        raise ended_by_hand()
    if len(compat.savepoints(wrapper)) > depth:
        raise left_open(wrapper.alias)
    end_sync_calls(job)
    others = (alias for alias, other in own.loans.items() if other is not loan and other.is_unfinished())
    if alias := job.left_open or next(others, None):
        raise left_open(alias)
    return output


def _marked_for_rollback() -> transaction.TransactionManagementError:
    return transaction.TransactionManagementError(
        "The handler returned, but its transaction was marked for rollback. "
        "Catch a database error outside an inner atomic() block."
    )

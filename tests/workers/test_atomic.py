"""`atomic=True`: a handler's writes commit exactly once, or not at all."""

import os
import signal
from collections import Counter

import pytest
from django.db import connection, transaction
from psycopg import IsolationLevel

from django_queuety import cancel_workflow, workflow
from django_queuety.models import Attempt, Workflow
from tests.app.models import Account, Entry
from tests.support import Probe, wait_until
from tests.workers import acts
from tests.workers.scenes import (
    QUICK,
    another_run_completes,
    attempts_spent,
    completed,
    failures,
    fan_out,
    outputs,
    several,
    starts,
    step_of,
    wait_until_gone,
)


@pytest.fixture(autouse=True)
def account(transactional_db):
    return Account.objects.create(name="shared")


def credited():
    """How often each branch's write has been committed."""
    return Counter(Entry.objects.values_list("amount", flat=True))


def in_transaction(state, item, index):
    return connection.in_atomic_block


def test_only_an_atomic_handler_runs_in_a_transaction(worker):
    worker()
    assert outputs(fan_out([0], in_transaction)) == [False]
    assert outputs(fan_out([0], in_transaction, atomic=True)) == [True]


def test_writes_of_failed_attempts_are_rolled_back(worker):
    worker()
    run = fan_out(["credit fail_once", "credit give_up", "credit"], atomic=True, max_attempts=2, fail_fast=False)
    assert failures(run) == {1: "PermanentError"}
    assert credited() == {0: 1, 2: 1}


def test_each_write_commits_once_while_workers_and_children_are_killed(worker, probe):
    run = fan_out(["credit add_to_balance"] * 200, atomic=True, max_attempts=5)
    for kill_parent in (True, False, True):
        command = worker("--threads", 4, queuety=QUICK)
        written = probe.wait_for("written", 10, worker=command.pid)
        os.kill(command.pid if kill_parent else written[0]["pid"], signal.SIGKILL)
        if not kill_parent:
            command.stop()
    worker(queuety=QUICK)
    completed(run)
    assert credited() == Counter(range(200))
    assert Account.objects.get().balance == 200


def die_after_commit(state, item, index):
    acts.note("start")
    acts.credit()
    transaction.on_commit(lambda: os.kill(os.getppid() if item == "worker" else os.getpid(), signal.SIGKILL))
    transaction.on_commit(acts.hang)
    return "kept"


@pytest.mark.parametrize("victim", ["child", "worker"])
def test_a_death_between_the_commit_and_its_report_repeats_nothing(worker, probe, victim):
    several(worker, 2, queuety=QUICK)
    run = fan_out([victim], die_after_commit, atomic=True)
    assert outputs(run) == ["kept"]
    assert (credited(), starts(probe, run)) == ({0: 1}, {0: 1})


@pytest.mark.parametrize("quorum", [1, 3])
def test_only_the_winners_of_a_race_commit(worker, quorum):
    several(worker, 2, "--threads", 4)
    for _ in range(8):
        out = completed(fan_out(["credit"] * 12, atomic=True, mode="quorum", quorum=quorum))
        assert out["succeeded"] == quorum
        assert credited() == Counter(entry["index"] for entry in out["results"])
        Entry.objects.all().delete()


@pytest.mark.parametrize(("limit", "error"), [("timeout", "JobTimeout"), ("deadline", "DeadlineExceeded")])
def test_a_stuck_handler_is_stopped_and_its_writes_are_dropped(worker, probe, limit, error):
    worker("--grace", 600)
    run = fan_out(["credit hang"], atomic=True, **{limit: 1.5})
    [written] = probe.wait_for("written")
    assert failures(run) == {0: error}
    wait_until_gone([written["pid"]])
    assert credited() == {}


@pytest.mark.sqlite
def test_jobs_that_wait_for_the_write_lock_do_not_keep_its_overdue_holder_alive(worker):
    worker("--grace", 600)
    run = fan_out(["credit hang"] * 2, atomic=True, timeout=0.5, fail_fast=False)
    assert failures(run) == {0: "JobTimeout", 1: "JobTimeout"}


def raise_on_commit(state, item, index):
    acts.credit()
    transaction.on_commit(acts.fail)
    return "kept"


def test_an_on_commit_error_is_logged_and_undoes_nothing(worker):
    command = worker()
    run = fan_out([0], raise_on_commit, atomic=True, max_attempts=3)
    assert outputs(run) == ["kept"]
    assert (credited(), attempts_spent(run)) == ({0: 1}, {})
    assert "on_commit callback" in command.log and "ValueError: no luck" in command.log


def dispatch_then(state, item, index):
    workflow("inner").for_each("items", acts.echo).dispatch({"items": [index]})
    return acts.branch(state, item, index)


def test_runs_that_it_dispatches_commit_with_it(worker):
    worker()
    run = fan_out(["fail_once", "give_up"], dispatch_then, atomic=True, max_attempts=2, fail_fast=False)
    assert failures(run) == {1: "PermanentError"}
    [inner] = Workflow.objects.filter(name="inner")
    assert inner.wait(30).state["items"] == [0]


@pytest.mark.postgresql
def test_a_cancelled_runs_handler_commits_nothing(worker, probe):
    command = worker()
    run = fan_out(["credit gate"], atomic=True)
    probe.wait_for("written")
    cancel_workflow(run)
    probe.open()
    probe.wait_for("end")
    assert command.stop() == 0
    assert credited() == {}


@pytest.mark.postgresql
def test_a_worker_that_is_stopped_in_a_handlers_transaction_blocks_nobody(worker, probe):
    first = worker(queuety=QUICK)
    run = fan_out(["credit worker_gate"], atomic=True)
    probe.wait_for("written")
    first.freeze()
    second = worker(queuety=QUICK)
    probe.open(second.pid)
    assert outputs(run) == [second.pid]
    second.stop()
    probe.open(first.pid)
    first.thaw()
    probe.wait_for("end", 2)
    another_run_completes()
    assert credited() == {0: 1}


@pytest.mark.postgresql
@pytest.mark.parametrize("mode", ["all", "first_success"])
def test_a_view_that_holds_the_run_and_wants_the_handlers_row_is_no_deadlock_victim(worker, probe, mode):
    worker()
    run = fan_out(["add_to_balance credit gate"], atomic=True, mode=mode)
    probe.wait_for("written")
    with transaction.atomic():
        cancel_workflow(run)
        probe.open()
        Account.objects.update(name="renamed")  # It waits for the handler, which must not wait for the view.
    assert list(Account.objects.values_list("name", "balance")) == [("renamed", 0)]


@pytest.mark.postgresql
def test_a_view_that_holds_a_row_the_handler_refers_to_can_cancel_its_run(worker, probe):
    worker()
    run = fan_out(["credit gate"], atomic=True)
    probe.wait_for("written")
    with transaction.atomic():
        Account.objects.select_for_update().get()
        probe.open()
        wait_until(someone_waits_for_a_lock)  # The handler, to check its deferred foreign key.
        cancel_workflow(run)
    another_run_completes()
    assert (step_of(run).succeeded, credited()) == (0, {})


def someone_waits_for_a_lock():
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_locks WHERE NOT granted")
        return cursor.fetchone()[0]


def lock_crosswise(state, item, index):
    probe = Probe.current()
    Account.objects.filter(pk=item[0]).update(name="first")
    probe.note("locked")
    probe.wait_for("locked", 2)
    Account.objects.filter(pk=item[1]).update(name="second")
    acts.credit()


@pytest.mark.postgresql
def test_handlers_that_deadlock_each_other_lose_no_attempt(worker, account):
    worker()
    pair = [account.pk, Account.objects.create().pk]
    completed(fan_out([pair, pair[::-1]], lock_crosswise, atomic=True))
    assert credited() == {0: 1, 1: 1}


def credit_together(state, item, index):
    """Its snapshot is taken before any rival commits."""
    acts.credit()
    acts.nap()


@pytest.mark.postgresql
@pytest.mark.parametrize("level", [IsolationLevel.REPEATABLE_READ, IsolationLevel.SERIALIZABLE], ids=lambda it: it.name)
def test_a_quorum_is_reached_under_a_stricter_isolation_level(worker, level):
    several(worker, 2, database={"OPTIONS": {"isolation_level": level}})
    for quorum in (30, 1):
        run = fan_out([0] * 40, credit_together, atomic=True, mode="quorum", quorum=quorum)
        out = completed(run)
        assert out["succeeded"] == quorum and not attempts_spent(run)
        assert credited() == Counter(entry["index"] for entry in out["results"])
        assert Attempt.objects.filter(step__workflow=run, error_type="OperationalError").count() < 10
        Entry.objects.all().delete()

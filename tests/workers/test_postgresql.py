"""Outages, poolers and connection counts."""

import time
from collections import Counter
from contextlib import nullcontext

import psycopg
import pytest
from django.core.management import call_command
from django.db import connection

from devtools.postgres import Postgres
from django_queuety import cancel_workflow
from django_queuety.models import Attempt, Worker, Workflow
from tests.app.models import Account, Entry
from tests.support import wait_until
from tests.support.invariants import check_invariants
from tests.workers import acts
from tests.workers.pgbouncer import pgbouncer
from tests.workers.project import project, query
from tests.workers.proxy import Proxy
from tests.workers.scenes import (
    QUICK,
    WORKER_TIMEOUT,
    another_run_completes,
    attempts_spent,
    busy_share,
    completed,
    fan_out,
    outputs,
    several,
    starts,
    wait_for_heartbeats,
)

pytestmark = pytest.mark.postgresql

NAMED = {"OPTIONS": {"application_name": "under test"}}
_WORKERS_OWN = "FROM pg_stat_activity WHERE application_name ^@ 'under test'"
# With this, only a notification can start a run within a test's patience.
NO_POLLING = {"POLL_INTERVAL": 3600}


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def open_connections():
    return ask(f"SELECT count(*) {_WORKERS_OWN}")


def drop_connections():
    return ask(f"SELECT count(pg_terminate_backend(pid, 30000)) {_WORKERS_OWN}")


@pytest.fixture
def own_server(transactional_db):
    """A server that the test may stop. This process and its workers use it in place of the shared one."""
    shared = dict(connection.settings_dict)
    with Postgres(durable=False) as server:
        connection.close()
        connection.settings_dict.update(NAME="postgres", PORT=server.port, PASSWORD=server.password)
        try:
            call_command("migrate", verbosity=0)
            yield server
            check_invariants()
        finally:
            connection.close()
            connection.settings_dict.update(shared)


@pytest.fixture
def proxy(postgres_server):
    with Proxy((postgres_server.host, postgres_server.port)) as proxy:
        yield proxy


def test_workers_ride_out_an_outage_longer_than_their_timeout(own_server, worker, probe):
    commands = several(worker, 2, "--threads", 2, queuety=QUICK | NO_POLLING)
    run = fan_out(["gate", "own_gate", "gate", "own_gate"])
    probe.wait_for("start", 4)
    connection.close()
    own_server.stop()
    probe.open()
    probe.wait_for("end", 2)
    assert busy_share(commands[0], lambda: time.sleep(2 * WORKER_TIMEOUT)) < 0.25  # The outage's length.
    own_server.start()
    for command in commands:
        command.wait_for_log("The database is back.")
        assert command.log.count("Lost the database") == 1
    wait_for_heartbeats(commands[0], 1.5 * WORKER_TIMEOUT)
    probe.open(1)
    probe.open(3)
    completed(run)
    assert starts(probe, run) == Counter(range(4)) and not Attempt.objects.exists()
    assert Worker.objects.count() == 2
    another_run_completes()


def test_a_worker_stops_cleanly_while_the_database_is_away(own_server, worker, probe):
    command = worker("--grace", 0)
    fan_out(["hang"])
    probe.wait_for("start")
    connection.close()
    own_server.stop()
    assert command.stop() == 0
    assert "Other workers will run" in command.log and "Traceback" not in command.log
    own_server.start()


def test_no_handler_is_given_a_connection_that_the_server_dropped(worker, probe):
    worker("--threads", 1, database=NAMED, queuety=NO_POLLING)
    kinds = [("query", acts.branch), ("query", acts.async_branch), ("query_in_thread", acts.async_branch)]
    for item, handler in kinds:
        completed(fan_out([item], handler))
    for item, handler in kinds:
        assert drop_connections() >= 1
        run = fan_out([item], handler)
        completed(run)
        assert starts(probe, run) == {0: 1}
    assert drop_connections() >= 1
    completed(fan_out(["query"], atomic=True))
    assert not Attempt.objects.exists()


@pytest.mark.parametrize("atomic", [False, True])
def test_a_connection_that_dies_under_a_handler_costs_no_attempt(worker, probe, atomic):
    Account.objects.create()
    worker(database=NAMED)
    run = fan_out(["query own_gate credit"], atomic=atomic)
    wait_until(lambda: open_connections() == 2 and probe.count("start"))
    drop_connections()
    probe.open(0)
    completed(run)
    assert (attempts_spent(run), Entry.objects.count()) == ({}, 1)


@pytest.mark.parametrize("committed", [True, False])
def test_a_commit_whose_outcome_is_unknown_loses_and_repeats_nothing(proxy, worker, probe, committed):
    worker("--threads", 1, database={"PORT": proxy.port})
    run = fan_out(["gate mark", "ok", "ok"])
    probe.wait_for("start")
    proxy.cut_at_commit(acts.mark(), committed=committed)  # It records the first branch, and claims the second.
    probe.open()
    assert completed(run)["succeeded"] == 3
    assert proxy.cuts == 1
    assert starts(probe, run) == Counter(range(3)) and not Attempt.objects.exists()


@pytest.mark.parametrize("committed", [True, False])
def test_an_atomic_commit_whose_outcome_is_unknown_writes_once(proxy, worker, probe, committed):
    Account.objects.create()
    worker(database={"PORT": proxy.port})
    proxy.cut_at_commit("app_entry", committed=committed)
    run = fan_out(["credit mark"], atomic=True)
    assert outputs(run) == [acts.mark()]
    assert (proxy.cuts, Entry.objects.count()) == (1, 1)
    assert (starts(probe, run), attempts_spent(run)) == ({0: 1 if committed else 2}, {})


def test_a_worker_that_is_stopped_in_its_own_transaction_blocks_nobody_for_long(worker, probe):
    first = worker(database=NAMED, queuety=QUICK)
    runs = []

    def is_writing():
        if not Workflow.objects.filter(status="running").exists():
            runs.append(fan_out(list(range(20_000)), acts.echo, stream_results=True))
        return ask(f"SELECT count(backend_xid) {_WORKERS_OWN}")

    def stopped_with_the_run_locked():
        first.thaw()
        wait_until(is_writing)
        first.freeze()
        return ask(f"SELECT count(backend_xid) {_WORKERS_OWN} AND state = 'idle in transaction'")

    wait_until(stopped_with_the_run_locked)
    second = worker(queuety=QUICK)
    assert {completed(run)["succeeded"] for run in runs} == {20_000}
    second.stop()
    first.thaw()
    another_run_completes()


@pytest.mark.parametrize("pooled", [False, True])
def test_a_stopped_workers_atomic_job_keeps_no_row_locked(worker, probe, postgres_server, database_url, pooled):
    account = Account.objects.create(name="shared")
    with pgbouncer(postgres_server) if pooled else nullcontext(postgres_server.port) as port:
        url = database_url.replace(f":{postgres_server.port}/", f":{port}/")
        first = worker(database_url=url, queuety=QUICK)
        run = fan_out(["add_to_balance note_locked worker_gate"], atomic=True, max_attempts=1)
        probe.wait_for("locked")
        first.freeze()
        with psycopg.connect(url) as bystander:
            # Its transaction stays open, perhaps on a server connection that the worker has used.
            assert "queuety" not in bystander.execute("SHOW application_name").fetchone()[0]
            second = worker(database_url=url, queuety=QUICK)
            probe.open(second.pid)
            assert outputs(run) == [second.pid]
            assert bystander.execute("SELECT 2").fetchone() == (2,)
        second.wait_for_log(f":{first.pid} has been silent")
        probe.open(first.pid)
        first.thaw()
        first.wait_for_log("No heartbeat got through")
        assert (first.stop(), second.stop()) == (0, 0)
    account.refresh_from_db()
    assert account.balance == 1


def test_the_pool_and_a_query_at_start_up_harm_nothing(worker, probe):
    worker("--processes", 2, database={"OPTIONS": {"pool": True}}, settings=project(at_start=[query]))
    run = fan_out(["query gate query"] * 16)  # Four times the pool's size.
    probe.wait_for("start", 16)
    probe.open()
    assert len(set(outputs(run))) == 16
    completed(fan_out(["query"] * 50, acts.async_branch))
    assert not Attempt.objects.exists()


def test_connections_stay_under_the_logged_ceiling(worker, probe):
    command = worker("--threads", 4, database=NAMED, settings={"DEBUG": True})
    assert "at most 8 database connections: 5 for handlers" in command.log
    runs = [fan_out(["query gate query"] * 200), fan_out(["query gate query"] * 200, acts.async_branch)]
    probe.wait_for("start", 104)
    probe.open()
    assert [len(set(outputs(run))) for run in runs] == [4, 1]
    completed(fan_out(["query_in_thread"] * 10, acts.async_branch))
    wait_until(lambda: open_connections() == 6, message=open_connections)


def test_pgbouncer_in_transaction_mode_gives_the_same_outcomes(postgres_server, worker, probe, signal_log):
    Account.objects.create()
    with pgbouncer(postgres_server) as port:
        database = {"PORT": port, "DISABLE_SERVER_SIDE_CURSORS": True}
        first, second = several(worker, 2, "--threads", 2, database=database, queuety=QUICK)
        assert outputs(fan_out(list(range(2000)), acts.echo)) == list(range(2000))
        completed(fan_out(["credit fail_once"] * 30, atomic=True, max_attempts=2))
        completed(fan_out(["credit"] * 10, atomic=True, mode="quorum", quorum=2))
        assert Entry.objects.count() == 32

        watched = fan_out(["watch"] * 4)
        probe.wait_for("start", 4, run=watched.pk)
        cancel_workflow(watched)
        probe.wait_for("cancelled", 4)
        wait_until(signal_log.filter(signal="workflow_cancelled").exists)

        held = fan_out(["gate"] * 4)
        probe.wait_for("start", 4, run=held.pk)
        first.kill()
        probe.open()
        assert outputs(held) == [second.pid] * 4
        assert second.stop() == 0
    assert "Lost the database" not in first.log + second.log

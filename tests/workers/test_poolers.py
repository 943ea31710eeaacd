"""A pooler whose made-up process id happens to be the real one, as Supavisor's can be."""

from contextlib import ExitStack, closing
from itertools import repeat

import psycopg
import pytest
from django.db import connection

from django_queuety import db
from tests.app.models import Account, Entry
from tests.db.leftovers import leftovers
from tests.support import wait_until
from tests.workers.pgbouncer import pgbouncer
from tests.workers.proxy import Proxy
from tests.workers.scenes import QUICK, another_run_completes, completed, fan_out

pytestmark = pytest.mark.postgresql


def hold_servers(stack, url, count):
    """Clients of the pooler, each in a transaction, and so each on a server connection of its own."""
    clients = [stack.enter_context(psycopg.connect(url)) for _ in range(count)]
    return {client.execute("SELECT pg_backend_pid()").fetchone()[0]: client for client in clients}


def test_a_lucky_id_does_not_pass_for_a_direct_connection(postgres_server, database_url, worker):
    Account.objects.create()
    with pgbouncer(postgres_server, size=1) as port:
        url = database_url.replace(f":{postgres_server.port}/", f":{port}/")
        with ExitStack() as stack:
            [pid] = hold_servers(stack, url, 1)
        # With one server connection, this id is right for every client and every statement.
        with Proxy((postgres_server.host, port), repeat(pid)) as proxy:
            command = worker("--threads", 1, database={"PORT": proxy.port}, queuety={"WORKER_TIMEOUT": 60})
            another_run_completes()
            completed(fan_out(["credit"] * 3, atomic=True))
            with psycopg.connect(url) as bystander:
                assert bystander.execute("SELECT pg_backend_pid()").fetchone() == (pid,)
                assert leftovers(bystander) == set()
            assert command.stop() == 0
    assert Entry.objects.count() == 3 and "Lost the database" not in command.log


def test_a_plain_relay_is_no_pooler(postgres_server, transactional_db, monkeypatch):
    with Proxy((postgres_server.host, postgres_server.port)) as proxy, monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "PORT", proxy.port)
        with closing(db.open_session()) as session:
            assert session.listen("anything") is not None
            session.query("SELECT 1")
            # A relay cannot be proved to be one, so the engine's settings end with its transaction.
            assert leftovers(session.connection) == {"LISTEN", "prepared statements"}


def test_a_worker_that_took_a_pooler_for_a_relay_finds_out_and_goes_on(postgres_server, database_url, worker):
    Account.objects.create()
    with pgbouncer(postgres_server, size=1) as port, Proxy((postgres_server.host, postgres_server.port)) as proxy:
        url = database_url.replace(f":{postgres_server.port}/", f":{port}/")
        command = worker("--threads", 1, database={"PORT": proxy.port, "OPTIONS": {"application_name": "fooled"}})
        another_run_completes()

        # The worker has proved that this address is a plain relay. Now it becomes a pooler with a lucky id.
        with ExitStack() as stack:
            [pid] = hold_servers(stack, url, 1)
        proxy.target, proxy.process_ids = (postgres_server.host, port), repeat(pid)
        end_sessions("application_name ^@ 'fooled'")
        command.wait_for_log("The database is back.")
        with psycopg.connect(url, autocommit=True) as bystander:
            assert "queuety" not in bystander.execute("SHOW application_name").fetchone()[0]
            assert leftovers(bystander) == {"LISTEN", "prepared statements"}
            bystander.execute("DISCARD ALL")  # For the worker, this is as if it were given another server connection.

        completed(fan_out(["credit"] * 3, atomic=True))
        command.wait_for_log("Something shares or resets the session")
        another_run_completes()
        with psycopg.connect(url) as bystander:
            assert leftovers(bystander) == set()
        assert command.stop() == 0
    assert Entry.objects.count() == 3


def test_a_handlers_own_transaction_is_ended_behind_a_pooler_too(postgres_server, worker, probe):
    Account.objects.create()
    with pgbouncer(postgres_server) as port:
        database = {"PORT": port, "OPTIONS": {"application_name": "it's 100% :mine"}}
        frozen = worker(database=database, queuety=QUICK)
        run = fan_out(["hold_write"])
        writing = "application_name ^@ 'it''s 100% :mine queuety-' AND query LIKE '%app_entry%'"
        wait_until(lambda: count_sessions(writing))
        frozen.freeze()
        worker(database={"PORT": port}, queuety=QUICK)
        probe.wait_for("start", 2)
        assert count_sessions(writing) == 0
        probe.open(0)
        completed(run)
    assert Entry.objects.count() == 1


def count_sessions(condition):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT 1 FROM pg_stat_activity WHERE {condition}")
        return cursor.rowcount


def end_sessions(condition):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE {condition}")

"""Workers that log in as one user and assume a role."""

import pytest
from django.db import connection

from tests.app.models import Account
from tests.workers.scenes import QUICK, another_run_completes, fan_out, outputs, wait_for_heartbeats

pytestmark = pytest.mark.postgresql


@pytest.fixture
def log_in(transactional_db):
    """`log_in("ann")` gives the database settings of a user whose only right is to assume the role `app`."""
    with connection.cursor() as cursor:
        cursor.execute("""
            CREATE ROLE app;
            CREATE USER ann NOINHERIT PASSWORD 'secret' IN ROLE app;
            CREATE USER bob NOINHERIT PASSWORD 'secret' IN ROLE app;
            GRANT ALL ON ALL TABLES IN SCHEMA public TO app;
            GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO app;
        """)
    yield lambda user: {"USER": user, "PASSWORD": "secret", "OPTIONS": {"assume_role": "app"}}
    with connection.cursor() as cursor:
        cursor.execute("DROP OWNED BY app; DROP ROLE ann, bob, app")


def grant(role):
    with connection.cursor() as cursor:
        cursor.execute(f"GRANT {role} TO app")


def freeze_with_a_row_locked(worker, probe, database):
    Account.objects.create()
    frozen = worker(database=database, queuety=QUICK)
    run = fan_out(["add_to_balance note_locked worker_gate"], atomic=True)
    probe.wait_for("locked")
    frozen.freeze()
    return frozen, run


@pytest.mark.parametrize(("user", "right"), [("ann", ""), ("ann", "pg_read_all_stats"), ("bob", "pg_signal_backend")])
def test_a_worker_that_is_frozen_in_a_transaction_is_taken_over(log_in, worker, probe, user, right):
    if right:
        grant(right)
    _frozen, run = freeze_with_a_row_locked(worker, probe, log_in("ann"))
    healthy = worker(database=log_in(user), queuety=QUICK)
    probe.open(healthy.pid)
    assert outputs(run) == [healthy.pid]
    assert Account.objects.get().balance == 1
    assert "Could not end" not in healthy.log and "cannot record" not in healthy.log


def test_failing_to_end_it_fails_no_heartbeat(log_in, worker, probe):
    grant("pg_read_all_stats")
    frozen, run = freeze_with_a_row_locked(worker, probe, log_in("ann"))
    healthy = worker(database=log_in("bob"), queuety=QUICK)
    probe.open(healthy.pid)
    healthy.wait_for_log(f":{frozen.pid} has been silent")
    wait_for_heartbeats(healthy, 0.5)
    another_run_completes()
    assert healthy.log.count("Could not end a silent worker's transactions") == 1
    assert "cannot record" not in healthy.log
    frozen.kill()
    assert outputs(run) == [healthy.pid]

"""Pools within the project's process never hold a connection of the engine's, nor anything that it has set."""

import threading
from contextlib import ExitStack, closing

import pytest
from dj_db_conn_pool.core import pool_container
from django.db import connection, connections
from django.db.backends.signals import connection_created

from django_queuety import cancel_workflow, db, workflow
from django_queuety.models import waiting
from django_queuety.testing import drain
from tests.db.leftovers import leftovers
from tests.engine.driver import branch, single
from tests.support import wait_until

pytestmark = pytest.mark.postgresql

SIZE = 2
_SQLALCHEMY = {"POOL_OPTIONS": {"POOL_SIZE": SIZE, "MAX_OVERFLOW": 0, "TIMEOUT": 5}}
POOLS = {
    "django": {"OPTIONS": {"pool": {"min_size": SIZE, "max_size": SIZE}}},
    "django-db-connection-pool": {"ENGINE": "dj_db_conn_pool.backends.postgresql", **_SQLALCHEMY},
    "token": {"ENGINE": "tests.db.backends.token", "PASSWORD": "expired", **_SQLALCHEMY},
    "late token": {"ENGINE": "tests.db.backends.late_token", "PASSWORD": "expired", **_SQLALCHEMY},
}


@pytest.fixture(params=POOLS)
def pool(request, transactional_db, monkeypatch):
    """Gives this process that pool in place of the test's plain connection."""
    plain = connections["default"]
    settings = plain.settings_dict | {"TOKEN": plain.settings_dict["PASSWORD"]} | POOLS[request.param]
    with monkeypatch.context() as patch:
        patch.setitem(connections.settings, "default", settings)
        connections["default"] = connections.create_connection("default")
        yield
        connection.close()
        connection.close_pool()
        if sqlalchemy_pool := pool_container.pop("default", None):
            sqlalchemy_pool.dispose()
    connections["default"] = plain


def leftovers_in_pool():
    connection.close()
    with ExitStack() as stack:
        every = [stack.enter_context(closing(connections.create_connection("default"))) for _ in range(SIZE)]
        return set().union(*map(leftovers, every))


def test_waiting_leaves_nothing_in_the_pool(pool, sql, monkeypatch):
    monkeypatch.setattr(waiting, "_IDLE_SECONDS", 0.05)
    run, made = workflow("awaited").then(single).dispatch({}), []

    def note(connection, **kwargs):
        made.append(connection.connection.info.backend_pid)

    def cancel_once_it_waits():
        wait_until(lambda: made)
        with closing(connection):
            cancel_workflow(run.pk)

    connection_created.connect(note)
    canceller = threading.Thread(target=cancel_once_it_waits)
    canceller.start()
    try:
        assert run.wait(30).status == "cancelled"
    finally:
        canceller.join()
        connection_created.disconnect(note)
    waiters, *_ = made
    wait_until(lambda: not sql(f"SELECT count(*) FROM pg_stat_activity WHERE pid = {waiters}"))
    assert leftovers_in_pool() == set()


def test_an_own_session_takes_no_place_in_the_pool(pool):
    with closing(db.open_session()) as session:
        assert session.listen("anything") is not None
        assert session.query("SHOW enable_seqscan") == [("off",)]
        assert leftovers_in_pool() == set()
        driver = session.connection.connection
    assert driver.closed


def test_an_atomic_stamp_leaves_nothing_in_the_pool(pool):
    flow = workflow("stamped").for_each("items", branch, "out", atomic=True)
    for _ in range(SIZE + 1):
        run = flow.dispatch({"items": [1, 2]})
        drain()
        assert run.wait(0).status == "completed"
        assert leftovers_in_pool() == set()

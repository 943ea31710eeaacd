"""A database of a test's own, for tests that migrate, restore or drop the tables."""

import secrets

import dj_database_url
import pytest
from django.db import connection

from django_queuety import db
from django_queuety.models import waiting
from tests.support.waiting import wait_until


@pytest.fixture
def empty_database(request, transactional_db, tmp_path):
    """Points this process, and the commands that the test starts, at a new database with no tables. Gives its URL.

    A test that starts commands must name this fixture before theirs, so that they are ended first.
    """
    usual = connection.settings_dict["NAME"]
    if connection.vendor == "postgresql":
        url = request.getfixturevalue("postgres_server").create_database(f"own_{secrets.token_hex(4)}")
    else:
        url = f"sqlite:///{tmp_path / 'own.sqlite3'}"
    switch_to(dj_database_url.parse(url)["NAME"])
    yield url
    switch_to(usual)


def switch_to(name):
    # The thread that serves `wait()` would go on answering from the other database, where the same ids are in use.
    wait_until(lambda: waiting._watcher._bell is None)
    connection.close()
    connection.settings_dict["NAME"] = name


def sql(statement):
    """Run one statement, and return its rows."""
    return db.borrow().query(statement)


def stored_rows():
    """The number of rows in each of the app's tables that has any, whatever the managers show."""
    tables = [name for name in connection.introspection.table_names() if name.startswith("django_queuety_")]
    counts = {name.removeprefix("django_queuety_"): sql(f"SELECT count(*) FROM {name}")[0][0] for name in tables}
    return {name: count for name, count in counts.items() if count}

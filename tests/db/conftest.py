from contextlib import ExitStack, closing

import pytest
from django.db import connection

from django_queuety import db
from django_queuety.db import hints
from tests.support.invariants import invariants  # noqa: F401


@pytest.fixture
def session(transactional_db, monkeypatch):
    """`session(PORT=1234)` opens one of the engine's own sessions, as a project with those settings would."""
    with ExitStack() as stack:

        def open_with(**settings):
            with monkeypatch.context() as patch:
                for key, value in settings.items():
                    patch.setitem(connection.settings_dict, key, value)
                return stack.enter_context(closing(db.open_session()))

        yield open_with


@pytest.fixture
def sql(postgres_server, transactional_db):
    """`sql(statement)` runs it as the superuser, on a connection of its own. It gives the first value, if any."""
    with postgres_server.connect(connection.settings_dict["NAME"]) as own:

        def run(statement):
            cursor = own.execute(statement)
            return next(iter(cursor.fetchone() or ()), None) if cursor.description else None

        yield run


@pytest.fixture
def warns_again(monkeypatch):
    """A missed notification is logged only once a minute, whichever test missed it."""
    monkeypatch.setattr(hints, "_between_warnings", hints.Pause(0))

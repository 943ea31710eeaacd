"""A full NOTIFY queue is a logged, harmless miss."""

from contextlib import contextmanager, suppress

import psycopg
import pytest
from django.core.management import call_command
from django.db import connection, transaction

from devtools.postgres import Postgres, server_version
from django_queuety import workflow
from django_queuety.models import Workflow
from tests.engine.driver import Driver, reports_for, single

pytestmark = pytest.mark.postgresql

# Before PostgreSQL 17 the queue holds 8 GB. So these stand in for its functions, and fail as it does: at the commit.
_STAND_INS = """
    CREATE TABLE notified (channel text);
    CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
        AS $$BEGIN RAISE SQLSTATE '54000' USING MESSAGE = 'too many notifications in the NOTIFY queue'; END$$;
    CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON notified INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse();
    CREATE FUNCTION pg_notify(text, text) RETURNS void LANGUAGE sql AS 'INSERT INTO notified VALUES ($1)';
    CREATE FUNCTION pg_notification_queue_usage() RETURNS float LANGUAGE sql AS 'SELECT 1.0';
    ALTER DATABASE postgres SET search_path = public, pg_catalog;
"""


@contextmanager
def full_queue(server):
    with server.connect() as other, server.connect() as listener:
        if server_version() < 17:
            other.execute(_STAND_INS)
        else:
            listener.execute("LISTEN stuck")
            listener.execute("BEGIN")  # It reads no notification until this ends.
            for size in (7000, 0):
                with suppress(psycopg.errors.ProgramLimitExceeded):
                    while True:
                        other.execute("SELECT pg_notify('stuck', repeat('x', %s))", [size])
        connection.close()
        yield


def test_neither_a_dispatch_nor_a_tick_fails_for_a_full_queue(transactional_db, caplog, warns_again):
    def misses():
        found = [record.getMessage() for record in caplog.records]
        caplog.clear()
        assert all("A notification was not sent" in message and "NOTIFY queue" in message for message in found), found
        return len(found)

    shared, flow = dict(connection.settings_dict), workflow("unheard").then(single)
    with Postgres(durable=False, settings={"max_notify_queue_pages": 64} if server_version() >= 17 else {}) as server:
        connection.close()
        connection.settings_dict.update(NAME="postgres", PORT=server.port, PASSWORD=server.password)
        worker = Driver(1)
        try:
            call_command("migrate", "django_queuety", verbosity=0)
            with full_queue(server):
                flow.dispatch({})
                assert misses() == 1

                transaction.set_autocommit(False)
                flow.dispatch({})
                transaction.commit()
                transaction.set_autocommit(True)
                assert misses() == 1

                tick = worker.tick(reports_for(worker.tick(slots=2).leases))
                assert (len(tick.ended_runs), tick.unrecorded) == (2, {})
                assert misses() >= 1
                assert list(Workflow.objects.values_list("status", flat=True)) == ["completed"] * 2
        finally:
            worker.session.close()
            connection.close()
            connection.settings_dict.update(shared)

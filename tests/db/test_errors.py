"""Each database error reads as an outage, as contention, as a refusal of some rows, or as none of these."""

import pytest
from django.db import Error, connection, transaction

from django_queuety import db, workflow
from django_queuety.models import Workflow
from tests.app.models import Account
from tests.engine.driver import Driver, single
from tests.workers.proxy import Proxy


@pytest.fixture(params=["straight", "relayed"])
def port(request, postgres_server):
    with Proxy((postgres_server.host, postgres_server.port)) as proxy:
        yield proxy.port if request.param == "relayed" else postgres_server.port


def kinds_of(session, error):
    asked = {"outage": session.is_outage, "contention": session.is_contention, "refusal": session.is_refusal}
    return [kind for kind, is_it in asked.items() if is_it(error)]


def outcome(session, *statements):
    with pytest.raises(Error) as caught, session.transaction():
        for statement in statements:
            session.query(statement)
    return kinds_of(session, caught.value)


@pytest.mark.postgresql
@pytest.mark.parametrize("owned", [True, False])
def test_each_state_has_its_meaning(session, owned):
    session = session() if owned else db.borrow()
    meanings = {
        ("outage",): ["08006", "57P01", "57P05", "25P03", "25P04"],
        ("contention",): ["55P03", "40P01", "40001"],
        ("refusal",): ["22021", "23505", "P0001", "54000", "57014", "53200", "XX001", "38000", "45000", "AB123"],
        (): ["53100", "42501", "42P01", "25006", "0A000", "58030"],
    }
    for kinds, states in meanings.items():
        for state in states:
            assert outcome(session, f"DO $$BEGIN RAISE SQLSTATE '{state}'; END$$") == list(kinds), state


@pytest.mark.postgresql
@pytest.mark.parametrize("owned", [True, False])
def test_a_session_that_the_server_ends_is_an_outage(session, sql, owned):
    session = session() if owned else db.borrow()
    endings = [["SELECT pg_terminate_backend(pg_backend_pid())"]]
    if int(sql("SHOW server_version_num")) >= 170_000:  # On older servers, the test above raises its state by hand.
        endings.append(["SET LOCAL transaction_timeout = 50", "SELECT pg_sleep(30)"])
    for statements in endings:
        with pytest.raises(Error, match="terminating connection") as caught, session.transaction():
            for statement in statements:
                session.defer(statement)
            session.query("SELECT 1")
        assert kinds_of(session, caught.value) == ["outage"]
        session.close()

    [(pid,)] = session.query("SELECT pg_backend_pid()")
    sql(f"SELECT pg_terminate_backend({pid}, 30000)")
    for _ in range(2):  # The first finds out, and the second finds it closed.
        with pytest.raises(Error) as caught:
            session.query("SELECT 1")
        assert kinds_of(session, caught.value) == ["outage"]
    session.close()


@pytest.mark.postgresql
@pytest.mark.parametrize(("statement_timeout", "lock_timeout"), [("150ms", "38ms"), ("1min", "250ms"), ("0", "250ms")])
def test_a_wait_for_a_lock_ends_before_the_statement_times_out(session, port, statement_timeout, lock_timeout):
    own = session(PORT=port, OPTIONS={"options": f"-c statement_timeout={statement_timeout}"})
    assert own.query("SHOW lock_timeout") == [(lock_timeout,)]
    Account.objects.create()
    with transaction.atomic():
        Account.objects.select_for_update().get()
        with pytest.raises(db.Busy):
            own.query("SELECT 1 FROM app_account FOR UPDATE")
        assert outcome(own, "SELECT 1 FROM app_account FOR UPDATE") == ["contention"]
    assert own.query("SELECT 1 FROM app_account FOR UPDATE") == [(1,)]


@pytest.mark.postgresql
def test_text_that_cannot_be_sent_costs_no_connection(session):
    own = session()
    with pytest.raises(UnicodeEncodeError), own.transaction():
        own.query("SELECT CAST(:text AS text)", text="\ud800")
    assert own.query("SELECT 1") == [(1,)]


@pytest.mark.sqlite
def test_sqlites_errors_have_their_meanings(session):
    own, account = session(), Account.objects.create()
    assert outcome(own, "INSERT INTO app_account SELECT * FROM app_account") == ["refusal"]
    assert outcome(own, "SELECT zeroblob(2000000000)") == ["refusal"]
    assert outcome(own, "SELECT * FROM missing") == []
    with transaction.atomic():
        account.save()
        assert outcome(own, "SELECT 1") == ["contention"]


@pytest.mark.sqlite
@pytest.mark.parametrize("owned", [True, False])
def test_text_that_is_not_utf_8_hides_no_other_row(session, owned):
    session = session() if owned else db.borrow()
    rows = session.query("VALUES ('a'), (CAST(x'62ff' AS text)), ('é'), (CAST(x'fe' AS text))")
    assert rows == [("a",), ("(not UTF-8) b\\xff",), ("é",), ("(not UTF-8) \\xfe",)]
    assert session.connection.connection.text_factory is str


@pytest.mark.sqlite
def test_a_run_whose_definition_is_not_utf_8_fails_alone(transactional_db):
    damaged, sound = (workflow("bytes").then(single).dispatch({}) for _ in range(2))
    with connection.cursor() as cursor:
        cursor.execute(
            "UPDATE django_queuety_workflow SET definition = definition || CAST(x'ff' AS text) WHERE id = %s",
            [damaged.pk],
        )
    worker = Driver(1)
    try:
        leases = [lease for _ in range(10) for lease in worker.tick(slots=10).leases]
    finally:
        worker.session.close()
    assert len(leases) == 1
    assert dict(Workflow.objects.values_list("id", "status")) == {damaged.pk: "failed", sound.pk: "running"}
    Workflow.objects.filter(pk=damaged.pk).update(definition=sound.definition)

"""What the state machine does not reach: rival transactions, and the worker's cues."""

import pytest
from django.db import OperationalError, connection, transaction

from django_queuety import db, pause_workflow, retry_workflow, workflow
from django_queuety.engine import presence
from django_queuety.engine.messages import End
from django_queuety.engine.stamp import stamp
from django_queuety.units import SECOND
from tests.engine.driver import BROKEN, branch, cleanup, reports_for


def fan_out(**options):
    return workflow("tick").for_each("items", branch, "found", **options)


def test_a_deadline_stops_what_a_failed_step_left_running(driver):
    worker, run = driver(), fan_out(deadline=100).on_failure(cleanup).dispatch({"items": [0] * 3})
    first, second = (worker.tick(slots=1).leases for _ in range(2))
    assert not worker.tick(reports_for(first, End.FATAL), slots=1).leases
    worker.session.skew_us = 101 * SECOND
    assert not worker.tick(slots=1).leases
    [cleaning] = worker.tick(reports_for(second, End.RETURNED), slots=1).leases
    assert cleaning.assignment.name == "on_failure"
    assert list(run.steps.get().jobs.values_list("status", "error_type")) == [
        ("failed", "Broken"),
        ("failed", "DeadlineExceeded"),
        ("pending", ""),
    ]


@pytest.mark.parametrize(("concurrency", "beside"), [(1, []), (2, [1]), (None, [1])])
def test_a_branch_that_a_deadline_failed_counts_until_its_handler_has_stopped(driver, concurrency, beside):
    worker, run = driver(), fan_out(deadline=100, concurrency=concurrency).dispatch({"items": [0, 0]})
    overtaken = worker.tick(slots=1).leases
    worker.session.skew_us = 101 * SECOND
    assert [ended.status for ended in worker.tick().ended_runs] == ["failed"]
    retry_workflow(run)
    worker.session.skew_us = SECOND
    assert [one.index for lease in worker.settle(slots=2).leases for one in lease.branches] == beside
    worker.session.skew_us = 2 * SECOND
    [lease] = worker.settle(reports_for(overtaken), slots=2).leases
    assert ([one.index for one in lease.branches], run.steps.get().succeeded) == ([0], 0)


def test_slots_allotted_to_retries_that_are_not_due_go_to_other_steps_at_once(driver):
    worker = driver()
    fan_out(priority=1).dispatch({"items": [0] * 4})
    soon, later = worker.tick(slots=1).leases, worker.tick(slots=3).leases
    worker.tick(reports_for(soon, End.RETURNED) | reports_for(later, End.DEFERRED, BROKEN._replace(delay=100)))
    other = fan_out().dispatch({"items": [0] * 3})
    tick = worker.tick(slots=4)
    assert ([len(claim.branches) for claim in tick.leases], tick.again) == ([1], True)
    tick = worker.tick(slots=3)
    assert ([claim.assignment.workflow_id for claim in tick.leases], tick.again) == ([other.pk], False)


def test_a_turn_under_a_rate_limit_is_work_to_wait_for_and_a_delay_is_not(driver):
    worker = driver()
    fan_out(rate_limit="1/h").dispatch({"items": [0]}, delay=100)
    assert not presence.has_work(worker.session, [])
    fan_out(rate_limit="1/h").dispatch({"items": [0, 0]})
    worker.tick(reports_for(worker.tick(slots=2).leases))
    assert presence.has_work(worker.session, [])
    assert not presence.has_work(worker.session, ["other"])


@pytest.mark.postgresql
def test_a_run_that_another_transaction_holds_delays_only_its_own_results(driver):
    worker = driver()
    held, free = (fan_out().dispatch({"items": [0]}) for _ in range(2))
    claims = worker.tick(slots=2).leases
    with transaction.atomic():
        pause_workflow(held)
        tick = worker.tick(reports_for(claims))
        assert [run.id for run in tick.ended_runs] == [free.pk]
        assert (list(tick.unrecorded), tick.contended) == ([claims[0].key], claims[0].assignment.step_id)
        with pytest.raises(db.Busy):
            worker.tick(tick.unrecorded, wait_for=tick.contended)
    assert [run.id for run in worker.tick(tick.unrecorded).ended_runs] == [held.pk]


@pytest.mark.postgresql
def test_a_lease_is_not_taken_back_from_under_an_atomic_commit(driver):
    worker, run = driver(), fan_out(atomic=True).dispatch({"items": [0]})
    [claim] = worker.tick(slots=1).leases
    lost = presence.find_strays(worker.session, worker.id + 1, (), judge_others=True)
    with (session := db.borrow()).transaction():
        assert stamp(session, claim.assignment.step_id, 0, claim.token, "7", None, {})
        with pytest.raises(db.Busy):
            worker.tick(lost, slots=1)
    assert not worker.tick(lost, slots=1).leases
    run.refresh_from_db()
    assert (run.status, run.state["found"]["winner"]["output"]) == ("completed", 7)


@pytest.mark.postgresql
@pytest.mark.parametrize(
    "options",
    [{"pool": {"min_size": 2, "max_size": 2}}, {"server_side_binding": True, "prepare_threshold": 0}],
    ids=str,
)
def test_stamps_survive_a_pool_and_a_driver_that_prepares_statements(driver, monkeypatch, options):
    fan_out(atomic=True).dispatch({"items": [0] * 4})
    [claim] = driver().tick(slots=4).leases
    connection.close()
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)
    try:
        for index in range(4):
            with (session := db.borrow()).transaction():
                session.query("SELECT :index", index=index)
                assert stamp(session, claim.assignment.step_id, index, claim.token, "null", None, {})
                transaction.set_rollback(True)
            if "pool" in options:
                connection.close()
    finally:
        connection.close()
        connection.close_pool()
        monkeypatch.undo()


@pytest.mark.postgresql
def test_a_connection_that_dies_after_a_lock_timeout_is_reported_as_lost(driver):
    session = driver().session
    with pytest.raises(OperationalError) as caught, session.transaction():
        [(pid,)] = session.query("SELECT pg_backend_pid()")
        db.borrow().query("SELECT pg_terminate_backend(:pid, 10000)", pid=pid)
        raise db.Busy
    assert session.is_outage(caught.value) and not isinstance(caught.value, db.Busy)

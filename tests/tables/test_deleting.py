from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, connections, transaction

from django_queuety.models import Job, Step, Workflow
from django_queuety.testing import drain
from tests.app.models import Account
from tests.support.databases import sql, stored_rows
from tests.support.invariants import invariants  # noqa: F401
from tests.support.waiting import PATIENCE, wait_until
from tests.tables import flows


def by_instance(run):
    Workflow.objects.get(pk=run.pk).delete()


def by_queryset(run):
    Workflow.objects.filter(pk=run.pk).delete()


def by_sql(run):
    sql(f"DELETE FROM django_queuety_workflow WHERE id = {run.pk}")


def by_foreign_key(run):
    """A project's constraint deletes the run with its owner."""
    sql("CREATE TABLE owner (id bigint PRIMARY KEY)")
    sql("INSERT INTO owner SELECT id FROM django_queuety_workflow")
    sql("ALTER TABLE django_queuety_workflow ADD FOREIGN KEY (id) REFERENCES owner ON DELETE CASCADE")
    sql(f"DELETE FROM owner WHERE id = {run.pk}")


def from_another_schema(run):
    sql("SET LOCAL search_path = ''")
    sql(f"DELETE FROM public.django_queuety_workflow WHERE id = {run.pk}")
    sql("RESET search_path")


ON_POSTGRESQL = [pytest.param(way, marks=pytest.mark.postgresql) for way in (by_foreign_key, from_another_schema)]


@pytest.mark.parametrize("delete", [by_instance, by_queryset, by_sql, *ON_POSTGRESQL])
def test_a_run_takes_its_own_rows_with_it(db, delete):
    flows.summed.dispatch({"items": [1, "no"]})
    drain()
    others = stored_rows()
    run = flows.summed.dispatch({"items": [1, 2, "no"]})
    drain()
    delete(run)
    assert stored_rows() == others == {"workflow": 1, "step": 2, "job": 3, "attempt": 1}


@pytest.mark.postgresql
def test_truncating_the_runs_alone_leaves_nothing(db):
    flows.summed.dispatch({"items": [1, "no"]})
    drain()
    sql("TRUNCATE django_queuety_workflow")
    assert not stored_rows()


def test_deleting_under_a_busy_worker_leaves_nothing_and_harms_nothing(worker):
    working = worker()
    for _ in range(3):
        for width in (2, 2, 30, 20_000):
            flows.endless.dispatch({"items": list(range(width))})
        wait_until(lambda: Step.objects.count() > 8 and Job.objects.filter(index=600).exists())
        Workflow.objects.all().delete()
        assert stored_rows() == {"worker": 1}
    assert flows.summed.dispatch({"items": [1, 2]}).wait(PATIENCE).state["sum"] == 6
    assert working.stop() == 0 and stored_rows() == {"workflow": 1, "step": 2, "job": 3}
    assert not any(word in working.log for word in ("Traceback", "Lost the database", "deadlock"))


@pytest.mark.postgresql
def test_an_atomic_job_of_a_deleted_run_commits_nothing(probe, worker):
    run, working = flows.holding.dispatch({"items": [1, 2]}), worker()
    probe.wait_for("held", 2)
    with transaction.atomic():
        by_sql(run)
        probe.open()
        # They come to their commits while the deletion holds their rows, and must not wait for it.
        busy = "SELECT 1 FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND pid <> pg_backend_pid()"
        wait_until(lambda: sql("SELECT pg_stat_clear_snapshot()") and not sql(busy))
    assert working.stop() == 0 and not Account.objects.exists() and not stored_rows()


@pytest.mark.postgresql
def test_a_deletion_takes_the_rows_that_were_added_while_it_waited(transactional_db):
    run = flows.summed.dispatch({"items": [1, 2]})

    def delete():
        try:
            by_instance(run)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        with transaction.atomic():
            Workflow.objects.select_for_update().get()
            deleted = pool.submit(delete)
            wait_until(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            drain()
            assert connection.in_atomic_block and Step.every.count() == 2
        deleted.result(PATIENCE)
    assert not stored_rows()

"""Upgrading the databases that the release of format 1 left behind. `make_format_1.py` says how they were made."""

import importlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from django.core.management import call_command
from django.db import DatabaseError, IntegrityError, OperationalError, connection, connections

from django_queuety import db, resume_workflow, retry_workflow
from django_queuety.engine.schedule import schedule
from django_queuety.leases import Leases
from django_queuety.models import Job, RateLimit, Step, Workflow
from django_queuety.store.changes import Changes
from django_queuety.store.rows import LOCKED_COLUMNS
from django_queuety.store.tables import STEPS_WITH_RUNS
from django_queuety.testing import drain
from django_queuety.units import SECOND
from tests.support.databases import sql, stored_rows
from tests.support.invariants import check_invariants
from tests.support.waiting import PATIENCE, wait_until
from tests.upgrade import flows, reading

FOLDER = Path(__file__).parent / "format_1"
migration = importlib.import_module("django_queuety.migrations.0002_format_2")

WAITS = {
    "retried before on_failure": "cleanup",
    "in flight": None,
    "in flight wide": "concurrency",
    "in flight with a deadline": "concurrency",
    "paused in flight": "paused",
    "backing off": "backoff",
    "backing off past its deadline": "backoff",
    "delayed": "delayed",
    "delayed and empty": "delayed",
    "rate limited": "turn",
    "waiting": None,
    "paused wide": "paused",
}

# Statements of format 1, with their values filled in.
HEARTBEAT = """
    INSERT INTO django_queuety_worker (id, host, pid, stored_queues, processes, threads, async_slots, running, stopping,
    started_us, heartbeat_us, expires_us) VALUES ({worker}, 'old', 1, '[]', 1, 1, 1, 0, false, 0, 0, NOW_US + 30000000)
    ON CONFLICT (id) DO UPDATE SET heartbeat_us = NOW_US, expires_us = NOW_US + 30000000
"""
LOCK_STEPS = "SELECT s.id, s.unimportable_us FROM django_queuety_step s"
STAMP = """
    UPDATE django_queuety_job SET status = 'succeeded', stored_output = '1000', finished_us = NOW_US
    WHERE id = {job} AND token = {token} AND status = 'running' RETURNING id
"""


@pytest.fixture
def format_1(empty_database):
    """The old database, as if it had been left a moment ago. Gives what format 1 read from it."""
    script = (FOLDER / f"{connection.vendor}.sql").read_bytes().decode()
    with connection.cursor() as cursor:
        (cursor.executescript if connection.vendor == "sqlite" else cursor.execute)(script)
    seen = json.loads((FOLDER / f"{connection.vendor}.json").read_text())
    move_times(time.time_ns() // 1000 - seen["made_us"])
    return seen["read"]


def move_times(by_us):
    with connection.cursor() as cursor:
        for table in stored_rows():
            columns = connection.introspection.get_table_description(cursor, f"django_queuety_{table}")
            for name in (one.name for one in columns if one.name.endswith("_us") and one.name != "interval_us"):
                cursor.execute(f"UPDATE django_queuety_{table} SET {name} = {name} + {by_us} WHERE {name} > 0")


def migrate():
    call_command("migrate", verbosity=0)


def run_named(name):
    return Workflow.objects.get(name=name)


def test_every_run_reads_as_it_did(format_1):
    migrate()
    assert reading.read() == format_1
    check_invariants()
    assert {run.name: run.current_step.waits_for for run in Workflow.objects.all() if run.is_live} == WAITS
    assert [rate.line_us for rate in RateLimit.objects.all()] == [0]

    session = db.borrow()
    changes = Changes(session, time.time_ns() // 1000)
    for step in changes.take(session.query(f"SELECT {LOCKED_COLUMNS} FROM {STEPS_WITH_RUNS}")):
        migrated = (step.waits_for, step.ready, step.wake_us)
        schedule(step, changes.now)
        assert migrated == (step.waits_for, step.ready, step.wake_us), step.run.name
        if step.status in ("running", "failed") and step.needs_contents:
            assert step.state_bytes == pytest.approx(step.run.contents.size, abs=10)

    call_command("queuety", "prune", "--older-than", "36500d", verbosity=0)
    rows = stored_rows()
    assert "tombstone" not in rows and rows["job"] == sum(step.expanded for step in Step.every.all())
    assert reading.read() == format_1


def test_every_run_ends_rightly(format_1, probe, signal_log, worker):
    migrate()
    succeeded = set(
        Job.objects.filter(status="succeeded", step__kind="for_each").values_list("step__workflow__name", "index")
    )
    move_times(-2 * 3600 * SECOND)
    probe.open()
    working = worker(queuety={"WORKER_TIMEOUT": 1})
    wait_until(lambda: not Step.every.filter(status="running", workflow__status="running").exists())
    wait_until(lambda: not Workflow.objects.exclude(cleanup="").exists())
    unfinished = Workflow.objects.exclude(status="completed")
    assert dict(unfinished.values_list("name", "status")) == {
        **dict.fromkeys(["failed", "failed wide", "owing on_failure", "backing off past its deadline"], "failed"),
        **dict.fromkeys(["paused in flight", "paused wide"], "paused"),
        "cancelled and owing a signal": "cancelled",
    }
    tidied = [*unfinished.filter(status="failed").values_list("name", flat=True), "retried before on_failure"]
    assert sorted(event["run"] for event in probe.events("tidied")) == sorted(tidied)

    for run in unfinished.exclude(status="cancelled"):
        (resume_workflow if run.is_live else retry_workflow)(run)
    for run in Workflow.objects.exclude(status="cancelled").exclude(name__startswith="completed"):
        state = run.wait(PATIENCE).state
        assert (run.status, state["sum"]) == ("completed", 2 * sum(range(len(state["items"])))), run.name
    ran = [(event["run"], event["index"]) for event in probe.events("ran")]
    assert len(ran) == len(set(ran)) and not succeeded.intersection(ran)
    wait_until(signal_log.filter(signal="workflow_cancelled").exists)

    again = flows.summing("completed").dispatch({}, idempotency_key="once")
    new = flows.summing("new").dispatch({"name": "new", "items": [0, 0]})
    assert again == run_named("completed") and new.wait(PATIENCE).state["sum"] == 2
    assert working.stop() == 0 and "Traceback" not in working.log
    check_invariants()


def test_an_old_worker_can_only_commit_the_atomic_jobs_that_it_still_holds(format_1, probe, worker):
    migrate()
    run = run_named("in flight")
    step = run.current_step
    leases = Leases(step.leases)
    held = {index: token for token in leases.owners() for index in leases.held(token)}
    [old_worker] = set(leases.owners().values())
    with pytest.raises(IntegrityError, match="trouble"):
        sql(HEARTBEAT.format(worker=old_worker))
    with pytest.raises(DatabaseError, match="unimportable_us"):
        sql(LOCK_STEPS)
    assert sql(STAMP.format(job=step.job_id(1), token=held[1]))

    move_times(-60 * SECOND)
    worker("--threads", 16, queuety={"WORKER_TIMEOUT": 1})
    wait_until(lambda: step.jobs.get(index=2).worker_id != old_worker)
    assert not sql(STAMP.format(job=step.job_id(2), token=held[2]))
    probe.open()
    assert run.wait(PATIENCE).state["sum"] == 0 + 1000 + 4


def test_an_old_web_process_can_still_dispatch(format_1, probe):
    """It names only the columns of format 1, as a copy of its earlier rows does here."""
    with connection.cursor() as cursor:
        described = connection.introspection.get_table_description(cursor, "django_queuety_step")
    columns = ", ".join(f'"{one.name}"' for one in described if one.name != "unimportable_us")
    dispatched = "workflow_id IN (SELECT id FROM django_queuety_workflow WHERE name IN ('waiting', 'delayed'))"
    sql(f"CREATE TABLE copies AS SELECT {columns} FROM django_queuety_step WHERE {dispatched}")
    migrate()
    sql(f"DELETE FROM django_queuety_step WHERE {dispatched}")
    sql(f"INSERT INTO django_queuety_step ({columns}) SELECT * FROM copies")

    assert reading.read() == format_1
    Workflow.objects.exclude(name__in=["waiting", "delayed"]).delete()
    probe.open()
    drain()
    assert [run.state["sum"] for run in Workflow.objects.all()] == [2, 2]


@contextmanager
def migrating_behind(url):
    """Gives a connection whose open transaction has read the runs, and the future of a migration."""

    def work():
        try:
            migrate()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool, psycopg.connect(url) as view:
        view.execute("SELECT count(*) FROM django_queuety_workflow")
        yield view, pool.submit(work)


@pytest.mark.postgresql
def test_it_neither_rewrites_the_jobs_nor_waits_for_an_old_workers_transaction(format_1, empty_database):
    before = sql("SELECT pg_relation_filenode('django_queuety_job')")
    with psycopg.connect(empty_database, application_name="queuety-00000000002a") as job:
        job.execute("SELECT count(*) FROM django_queuety_job")
        migrate()
        with pytest.raises(psycopg.OperationalError):
            job.commit()
    assert sql("SELECT pg_relation_filenode('django_queuety_job')") == before


@pytest.mark.postgresql
def test_it_gives_way_to_a_transaction_that_locks_in_the_other_order(format_1, empty_database):
    with migrating_behind(empty_database) as (view, migrated):
        wait_until(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        view.execute("UPDATE django_queuety_step SET priority = 0")
        view.commit()
        migrated.result(PATIENCE)
    assert reading.read() == format_1


@pytest.mark.postgresql
def test_it_names_a_transaction_that_does_not_end_and_changes_nothing(format_1, empty_database, monkeypatch):
    monkeypatch.setattr(migration, "WORKERS_GRACE_SECONDS", 0)
    monkeypatch.setattr(migration, "PATIENCE_SECONDS", 1)
    with migrating_behind(empty_database) as (view, migrated):
        with pytest.raises(OperationalError, match=f"nothing was migrated.*{view.info.backend_pid}"):
            migrated.result(PATIENCE)
        view.execute(LOCK_STEPS)

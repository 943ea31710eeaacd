import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection, connections, models, transaction
from django.db.models import F
from django.db.models.signals import pre_delete

from django_queuety import QueuetyError, cancel_workflow, pause_workflow, retry_workflow
from django_queuety import db as database
from django_queuety.models import Attempt, Job, RateLimit, Step, Tombstone, Workflow
from django_queuety.reports.workers import now_us
from django_queuety.store import prune
from django_queuety.testing import drain
from tests.commands import flows
from tests.support.waiting import PATIENCE, wait_until

EVERYTHING = ("prune", "--older-than", "0s", "--include-failed", "--json")


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(prune, "BATCH_RUNS", 3)
    monkeypatch.setattr(prune, "BATCH_ROWS", 40)


def left():
    return set(Workflow.objects.values_list("pk", flat=True))


def rows():
    return [manager.count() for manager in (Workflow.objects, Step.every, Job.objects, Attempt.objects)]


def stored_jobs():
    """With those that wait to be swept away."""
    [(count,)] = database.borrow().query(f"SELECT count(*) FROM {Job._meta.db_table}")
    return count


def in_thread(function):
    try:
        return function()
    finally:
        connections.close_all()


def test_it_takes_old_ended_runs_and_failed_ones_only_when_asked(queuety):
    completed, failed = flows.fan.dispatch({"items": [1, 2]}), flows.fan.dispatch({"items": [1, "no"]})
    cancelled, recent = cancel_workflow(flows.single.dispatch()), flows.single.dispatch()
    drain()
    running, paused = flows.single.dispatch(), pause_workflow(flows.single.dispatch())
    month = timedelta(days=31)
    Workflow.objects.update(created_at=F("created_at") - month)
    Workflow.objects.exclude(pk=recent.pk).update(finished_at=F("finished_at") - month)

    before = rows()
    planned = queuety("prune", "--older-than", "30d", "--dry-run", "--json")
    assert queuety("prune", "--older-than", "30d", "--dry-run").startswith("Would delete 2 runs and ")
    assert rows() == before
    assert queuety("prune", "--older-than", "30d", "--json") == planned | {"dry_run": False}
    assert planned["jobs"] == before[2] - rows()[2]
    assert left() == {failed.pk, recent.pk, running.pk, paused.pk} and not left() & {completed.pk, cancelled.pk}

    said = queuety("prune", older_than=timedelta(0), include_failed=True, name="fan")
    assert said.endswith("#] 3/3 runs and jobs deleted\nDeleted 1 run and 2 jobs.\n")
    assert left() == {recent.pk, running.pk, paused.pk} and not Attempt.objects.exists()


def test_a_run_stays_until_its_signal_is_delivered(queuety, signal_log):
    cancel_workflow(flows.single.dispatch())
    assert "Kept 1 run with a job or a signal" in queuety("prune", "--older-than", "0s")
    drain()
    assert signal_log.get().signal == "workflow_cancelled"
    assert queuety(*EVERYTHING)["runs"] == 1 and rows() == [0, 0, 0, 0]


def test_a_failed_run_stays_while_a_branch_runs_or_on_failure_waits(worker, probe):
    straggling = flows.holding.dispatch({"items": ["hold", "fail"]})
    untidy, live = flows.tidied.dispatch({"items": ["no"]}), flows.mail.dispatch()
    worker("--queues", "default,main")
    assert straggling.wait(PATIENCE).status == untidy.wait(PATIENCE).status == "failed"
    ids = [straggling.pk, untidy.pk, live.pk, 987654]
    assert prune.delete_runs(database.borrow(), ids) == []
    probe.open()
    assert wait_until(lambda: prune.delete_runs(database.borrow(), ids)) == [straggling.pk]
    assert left() == {untidy.pk, live.pk}


def test_a_pruned_run_frees_its_key(queuety):
    first = flows.single.dispatch(idempotency_key="once")
    drain()
    queuety(*EVERYTHING)
    assert flows.single.dispatch(idempotency_key="once").pk > first.pk


def test_an_interrupted_deletion_leaves_nothing_half_readable_and_the_next_ends_it(queuety, small_batches):
    failed = flows.fan.dispatch({"items": [*range(129), "no"]})
    done = flows.streamed.dispatch({"items": list(range(130))})
    drain()
    done.refresh_from_db()
    results = done.state["fan_results"]["results"]
    done.refresh_from_db()
    batches = prune.prune(database.borrow(), Workflow.objects.all())
    assert [next(batches), next(batches)] == [([failed.pk, done.pk], 0), ([], 40)]
    batches.close()

    assert rows() == [0, 0, 0, 0] and stored_jobs() == 220
    with pytest.raises(Workflow.DoesNotExist):
        retry_workflow(failed)
    with pytest.raises(QueuetyError, match="deleted"):
        _ = done.state
    with pytest.raises(QueuetyError, match="deleted"):
        list(results)
    fresh = flows.fan.dispatch({"items": [1, 2]})
    drain()
    assert queuety("stats", "--json")["queues"]["default"]["succeeded_last_minute"] == 2
    assert queuety("prune", "--older-than", "1d", "--json")["jobs"] == 220
    assert left() == {fresh.pk} and rows() == [1, 1, 2, 0]
    assert stored_jobs() == 2 and not Tombstone.every.exists()


def test_a_run_that_sql_has_put_back_keeps_its_jobs(queuety):
    run = flows.fan.dispatch({"items": [1, "no"]})
    drain()
    session = database.borrow()
    tables = [model._meta.db_table for model in (Workflow, Step)]
    for table in tables:
        session.query(f"CREATE TEMPORARY TABLE copy_of_{table} AS SELECT * FROM {table}")
    assert next(prune.prune(session, Workflow.objects.all())).runs == [run.pk]
    for table in tables:
        session.query(f"INSERT INTO {table} SELECT * FROM copy_of_{table}")

    assert rows() == [1, 1, 2, 1]
    assert queuety("prune", "--older-than", "1d", "--json")["jobs"] == 0
    assert rows() == [1, 1, 2, 1] and not Tombstone.every.exists()


def test_a_run_that_is_retried_after_it_was_chosen_stays(db, monkeypatch):
    run = flows.fan.dispatch({"items": [1, "no"]})
    drain()
    choose = prune._next_ids

    def choose_then_retry(*arguments):
        return [retry_workflow(run_id).pk for run_id in choose(*arguments)]

    monkeypatch.setattr(prune, "_next_ids", choose_then_retry)
    assert prune.delete_runs(database.borrow(), [run.pk]) == []
    assert rows() == [1, 1, 2, 1]


@pytest.mark.postgresql
def test_an_uncommitted_retry_neither_blocks_it_nor_loses_its_run(transactional_db):
    run = flows.fan.dispatch({"items": ["no"]})
    drain()
    with ThreadPoolExecutor(1) as pool, transaction.atomic():
        retry_workflow(run)
        assert pool.submit(in_thread, lambda: prune.delete_runs(database.borrow(), [run.pk])).result(PATIENCE) == []
    assert left() == {run.pk}


def test_of_a_retry_and_a_deletion_at_once_exactly_one_happens(transactional_db):
    ids = [flows.fan.dispatch({"items": [1, "no"]}).pk for _ in range(15)]
    drain()
    together = threading.Barrier(2, timeout=PATIENCE)

    def delete():
        for run_id in ids:
            together.wait()
            yield from prune.delete_runs(database.borrow(), [run_id])

    retried = set()
    with ThreadPoolExecutor(1) as pool:
        deleted = pool.submit(in_thread, lambda: set(delete()))
        for run_id in ids:
            together.wait()
            try:
                retried.add(retry_workflow(run_id).pk)
            except Workflow.DoesNotExist:
                continue
    assert left() == retried == set(ids) - deleted.result()


@pytest.mark.sqlite
def test_it_outwaits_a_writer_that_holds_the_lock_past_the_busy_timeout(transactional_db):
    run = flows.single.dispatch()
    drain()
    tries, twice = [], threading.Event()

    def note(execute, sql, *arguments):
        tries.append(sql)
        if tries.count("BEGIN IMMEDIATE") == 2:
            twice.set()
        return execute(sql, *arguments)

    def delete():
        connection.cursor().execute("PRAGMA busy_timeout = 10")
        with connection.execute_wrapper(note):
            return prune.delete_runs(database.borrow(), [run.pk])

    with ThreadPoolExecutor(1) as pool:
        with transaction.atomic():
            deleted = pool.submit(in_thread, delete)
            assert twice.wait(PATIENCE)
        assert deleted.result(PATIENCE) == [run.pk]


def test_a_run_that_the_project_protects_stays_and_the_others_go(queuety):
    ids = [flows.single.dispatch().pk for _ in range(5)]
    drain()

    def protect(instance, **kwargs):
        if instance.pk == ids[3]:
            raise models.ProtectedError("An invoice refers to it.", set())

    pre_delete.connect(protect, Workflow)
    try:
        assert queuety(*EVERYTHING) == {"dry_run": False, "runs": 4, "jobs": 4, "kept": 1}
    finally:
        pre_delete.disconnect(protect, Workflow)
    assert left() == {ids[3]} and rows() == [1, 1, 1, 0]


def test_only_long_idle_rate_keys_are_forgotten(queuety):
    now = now_us()
    for key, next_us, line_us in [("idle", 5, 0), ("used", now, 0), ("held", 2 * now, 0), ("lined up", 5, now)]:
        RateLimit.objects.create(id=key, next_us=next_us, line_us=line_us)
    queuety(*EVERYTHING)
    assert {rate.pk for rate in RateLimit.objects.all()} == {"used", "held", "lined up"}


def test_it_works_in_batches_beside_a_busy_worker(worker, small_batches):
    old = [flows.fan.dispatch({"items": list(range(size))}).pk for size in (900, *[3] * 20)]
    drain()
    working = worker()
    live, batches = [], []
    for batch in prune.prune(database.borrow(), Workflow.objects.filter(pk__lte=old[-1])):
        batches.append(batch)
        live.append(flows.fan.dispatch({"items": list(range(10))}))
    assert [run_id for batch in batches for run_id in batch.runs] == old
    assert all(len(batch.runs) <= 3 and batch.jobs <= 40 for batch in batches)
    assert all(len(run.wait(PATIENCE).state["fan_results"]["results"]) == 10 for run in live)
    assert left() == {run.pk for run in live} and "Traceback" not in working.log

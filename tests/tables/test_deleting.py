from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, connections, transaction
from django.db.models import ProtectedError

from django_queuety import InvalidTransition, cancel_workflow, retry_workflow, send_event
from django_queuety import db as database
from django_queuety.engine.tick import Engine
from django_queuety.models import InboxEntry, Job, Step, Workflow
from django_queuety.testing import drain
from django_queuety.testing.inline import InlineWorker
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


def in_thread(delete, run):
    try:
        delete(run)
    finally:
        connections.close_all()


def waiting_tree():
    """Two children and three grandchildren, one of which has an event and an inbox entry."""
    run = flows.clan.dispatch({"items": [[1, 2], [3]]})
    drain()
    send_event(Workflow.objects.latest("pk"), "go")
    return run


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
    waiting_tree()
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

    with ThreadPoolExecutor(1) as pool:
        with transaction.atomic():
            Workflow.objects.select_for_update().get()
            deleted = pool.submit(in_thread, by_instance, run)
            wait_until(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            drain()
            assert connection.in_atomic_block and Step.every.count() == 2
        deleted.result(PATIENCE)
    assert not stored_rows()


@pytest.mark.parametrize("delete", [by_instance, by_queryset, by_sql, *ON_POSTGRESQL])
def test_a_root_takes_its_tree_with_it(db, delete):
    flows.clan.dispatch({"items": [[1]]})
    drain()
    others = stored_rows()
    run = waiting_tree()
    assert {"workflow": 9, "event": 1, "inboxentry": 1}.items() <= stored_rows().items()
    delete(run)
    assert stored_rows() == others


def test_the_orm_refuses_a_child_without_its_root(db):
    run, other = waiting_tree(), flows.summed.dispatch({"items": [1]})
    child, before, runs = run.children.earliest("pk"), stored_rows(), Workflow.objects
    for some in (child, child.children.earliest("pk"), run.children.all(), runs.exclude(pk=run.pk)):
        with pytest.raises(InvalidTransition, match=f"is a child run. Delete run {run.pk},"):
            some.delete()
    for refused_by_django in (runs.all()[:1], runs.values("pk")):
        with pytest.raises(TypeError, match="delete"):
            refused_by_django.delete()
    assert stored_rows() == before and not hasattr(runs, "delete")

    runs.select_for_update().filter(children=child).order_by("name").delete()
    assert runs.get() == other
    waiting_tree()
    runs.all().delete()
    assert not stored_rows()


@pytest.mark.parametrize("delete", [by_instance, by_queryset])
def test_foreign_keys_to_descendants_get_their_on_delete(links, delete):
    run = waiting_tree()
    grandchild, before = Workflow.objects.latest("pk"), stored_rows()
    links.create(cascade=grandchild)
    kept, guard = links.create(set_null=grandchild), links.create(protect=grandchild)
    with pytest.raises(ProtectedError):
        delete(run)
    assert stored_rows() == before
    guard.delete()
    delete(run)
    assert not stored_rows() and list(links.values_list("pk", "set_null")) == [(kept.pk, None)]


ALONE = [by_sql, pytest.param(from_another_schema, marks=pytest.mark.postgresql)]


@pytest.mark.parametrize("delete", ALONE)
def test_a_child_that_sql_deletes_is_a_failed_branch_and_a_retry_replaces_it(db, delete):
    run = flows.clan.dispatch({"items": [[1, 2]]})
    drain()
    delete(run.children.get())
    assert Workflow.objects.get() == run
    drain()
    assert "WorkflowDeleted: Its child run was deleted." in run.wait(0).error

    retry_workflow(run)
    drain()
    for grandchild in run.children.get().children.all():
        send_event(grandchild, "go")
    drain()
    assert run.wait(0).status == "completed"


def tick_until_a_child_is_asked():
    engine = Engine(database.borrow(), 0, InlineWorker(1, 1))
    wait_until(lambda: engine.tick({}) and InboxEntry.objects.filter(token__isnull=False).exists())


@pytest.mark.parametrize("operate", [retry_workflow, cancel_workflow])
def test_a_child_that_is_deleted_with_a_question_unread_still_answers(db, operate):
    run = flows.family.dispatch({"items": ["no"]})
    drain()
    operate(run)
    tick_until_a_child_is_asked()
    assert run.children.get().question is None
    by_sql(run.children.get())
    drain()
    run.refresh_from_db()
    assert (run.status, run.undo_status) in [("failed", None), ("cancelled", "failed")]
    assert Job.objects.filter(error_type="WorkflowDeleted").count() == 1


def test_deleting_trees_under_a_busy_worker_leaves_nothing_and_harms_nothing(worker):
    working = worker()
    for delete in (by_sql, by_instance, by_queryset):
        runs = [flows.endless_tree.dispatch({"items": [[1, 2, 3]] * width}) for width in (1, 3, 200)]
        wait_until(lambda: Workflow.objects.filter(name="leaf", status="completed").count() > 10)
        for run in runs:
            delete(run)
        assert stored_rows() == {"worker": 1}
    assert flows.family.dispatch({"items": [1, 2]}).wait(PATIENCE).status == "completed"
    assert working.stop() == 0
    assert not any(word in working.log for word in ("Traceback", "Lost the database", "deadlock"))


@pytest.mark.postgresql
def test_a_question_that_is_posted_while_its_child_is_deleted_gets_an_answer(transactional_db):
    run = flows.family.dispatch({"items": ["no"]})
    drain()
    child = retry_workflow(run).children.get()

    with ThreadPoolExecutor(1) as pool:
        with transaction.atomic():
            tick_until_a_child_is_asked()
            deleted = pool.submit(in_thread, by_sql, child)
            wait_until(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        deleted.result(PATIENCE)
    drain()
    assert "WorkflowDeleted" in run.wait(0).error

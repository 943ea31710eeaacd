import pytest

from django_queuety import InvalidTransition, cancel_workflow, retry_workflow, send_event
from django_queuety import db as database
from django_queuety.models import Event, Workflow
from django_queuety.store import prune
from django_queuety.testing import drain
from tests.app.models import Account
from tests.commands.test_prune import EVERYTHING, left
from tests.support.databases import stored_rows
from tests.support.waiting import PATIENCE, wait_until
from tests.tables import flows
from tests.tables.conftest import links  # noqa: F401

# A test with this mark runs twice: with trees that fit in one transaction, and with trees that do not.
any_size = pytest.mark.parametrize("most_runs", [500, 2], ids=["small", "large"], indirect=True)


@pytest.fixture
def most_runs(request, monkeypatch):
    monkeypatch.setattr(prune, "BATCH_RUNS", getattr(request, "param", 2))
    return prune.BATCH_RUNS


def delete(*runs):
    return prune.delete_runs(database.borrow(), [run.pk for run in runs])


def failed_tree():
    """It has failed, and holds two children and three grandchildren, which wait for an event."""
    run = flows.clan.dispatch({"items": [[1, 2], [3], ["x"]]})
    drain()
    cancel_workflow(Workflow.objects.filter(root_id=run.pk).latest("pk"))
    drain()
    assert run.wait(0).status == "failed" and Workflow.objects.filter(root_id=run.pk, status="paused").count() == 5
    return run


@any_size
def test_it_takes_whole_trees_with_their_held_children_and_events(queuety, most_runs):
    live = flows.listeners.dispatch({"items": [1, 2]})
    drain()
    send_event(live.children.earliest("pk"), "go")
    drain()
    others, ended_child = stored_rows(), live.children.get(status="completed")
    flows.family.dispatch({"items": [1, 2, 3]})
    send_event(failed_tree().children.earliest("pk").children.earliest("pk"), "go")

    assert delete(ended_child) == [] and queuety(*EVERYTHING, "--name", "leaf")["runs"] == 0
    planned = queuety(*EVERYTHING, "--dry-run")
    assert (planned["runs"], planned["kept"]) == (12, 0)
    assert queuety(*EVERYTHING) == planned | {"dry_run": False}
    assert stored_rows() == others


def test_a_tree_stays_until_its_children_have_been_cancelled_and_said_so(queuety, signal_log):
    run = flows.listeners.dispatch({"items": [1, 2]})
    drain()
    cancel_workflow(run)
    assert delete(run) == []
    drain()
    assert signal_log.filter(signal="workflow_cancelled").count() == 3 and delete(run) == [run.pk]

    run = failed_tree()
    # Nothing but the child shows that it has a signal to deliver, and an undo to run.
    cancel_workflow(Workflow.objects.filter(root_id=run.pk, status="paused").latest("pk"))
    assert queuety(*EVERYTHING)["kept"] == 1 and delete(run) == []
    drain()
    assert delete(run) == [run.pk] and not stored_rows()


def test_a_tree_stays_while_a_held_child_runs_a_job(worker, probe):
    run = flows.listeners.dispatch({"items": ["hold", 1]})
    worker()
    probe.wait_for("held")
    cancel_workflow(run.children.latest("pk"))
    assert run.wait(PATIENCE).status == "failed"
    wait_until(lambda: run.children.filter(status="paused").exists() and "inboxentry" not in stored_rows())
    assert delete(run) == []
    probe.open()
    assert wait_until(lambda: delete(run)) == [run.pk] and stored_rows() == {"worker": 1}


@any_size
@pytest.mark.parametrize("undone", ["root", "child"])
def test_only_an_operator_gives_up_a_failed_undo(queuety, most_runs, undone):
    run = flows.listeners.dispatch({"items": [1, 2, "stubborn"]})
    drain()
    cancel_workflow(run if undone == "root" else run.children.latest("pk"))
    assert delete(run) == []
    drain()
    assert run.children.latest("pk").undo_status == "failed"
    assert "Kept 1 run" in queuety("prune", "--older-than", "0s", "--include-failed") and len(left()) == 4
    assert delete(run) == [run.pk] and not stored_rows()


@any_size
def test_foreign_keys_to_descendants_are_applied_and_a_protected_tree_stays_whole(queuety, most_runs, links):  # noqa: F811
    protected, other = (flows.dynasty.dispatch({"items": [[1, 2], [3]]}) for _ in range(2))
    drain()
    links.create(protect=protected.children.earliest("pk"))
    links.create(cascade=other.children.earliest("pk"))
    links.create(set_null=other.children.earliest("pk").children.earliest("pk"))
    assert queuety(*EVERYTHING)["kept"] == 1 and len(left()) == 6
    assert Workflow.objects.get(root_id=None).hold is None
    assert links.count() == 2 and not links.filter(set_null__isnull=False).exists()


@pytest.mark.parametrize("transactions", [1, 2, 3, 5])
def test_an_interrupted_deletion_leaves_a_tree_that_rests_and_the_next_ends_it(queuety, most_runs, transactions):
    run = failed_tree()
    undone = Account.objects.count()
    batches = prune.prune(database.borrow(), Workflow.objects.all())
    assert all(len(next(batches).runs) <= most_runs for _ in range(transactions))
    batches.close()

    assert run.pk in left() and len(left()) < 8
    assert set(Workflow.objects.exclude(pk=run.pk).values_list("parent", flat=True)) <= left()
    for operate in (retry_workflow, cancel_workflow):
        with pytest.raises(InvalidTransition, match="partly deleted"):
            operate(run)
    before = stored_rows()
    drain()
    assert stored_rows() == before and Account.objects.count() == undone
    assert queuety(*EVERYTHING)["kept"] == 0 and not stored_rows()


def test_a_large_tree_that_is_retried_after_it_was_chosen_stays_whole(db, most_runs, monkeypatch):
    run, bury = failed_tree(), prune._bury_descendants

    def retry_then_bury(*arguments):
        retry_workflow(run)
        return bury(*arguments)

    monkeypatch.setattr(prune, "_bury_descendants", retry_then_bury)
    assert delete(run) == [] and len(left()) == 8 and Workflow.objects.get(pk=run.pk).hold is None


def test_an_event_that_raced_a_deletion_is_forgotten(queuety):
    live = flows.listener.dispatch({"item": 1})
    send_event(live, "go")
    Event.objects.create(workflow_id=live.pk + 1, name="go", sent_us=0)
    queuety(*EVERYTHING)
    assert Event.objects.get().workflow == live

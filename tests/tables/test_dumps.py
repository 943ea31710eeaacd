import subprocess

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import IntegrityError, connection, models

from django_queuety import cancel_workflow, pause_workflow, resume_workflow, retry_workflow, send_event, workflow
from django_queuety import db as database
from django_queuety.models import Attempt, Event, InboxEntry, Job, RateLimit, Step, Workflow, fields
from django_queuety.store import prune
from django_queuety.testing import drain
from tests.app.models import Account
from tests.support.databases import sql, stored_rows, switch_to
from tests.support.invariants import check_invariants
from tests.support.waiting import PATIENCE
from tests.tables import flows

AWKWARD = " \x1b[31m\r\n\r\t\x7f\x85\u2028\ufffe <&> é😀 "


def every_row():
    tables = (Workflow, Step, Job, Attempt, RateLimit, InboxEntry, Event)
    return [list(model._base_manager.order_by("pk").values()) for model in tables]


def dump(path, *options):
    call_command("dumpdata", "django_queuety", *options, format=path.suffix[1:], output=path)
    return path


def load(path):
    call_command("loaddata", path, verbosity=0)


def flush():
    call_command("flush", interactive=False)


def total_of_a_new_run():
    run = flows.summed.dispatch({"items": [1, 2, 3]})
    drain()
    return run.wait(0).state["sum"]


def half_prune(run):
    assert next(prune.prune(database.borrow(), Workflow.objects.filter(pk=run.pk))).runs == [run.pk]


@pytest.mark.parametrize("extension", ["json", "jsonl", "xml", "yaml"])
def test_every_row_comes_back_and_the_runs_go_on(transactional_db, signal_log, tmp_path, extension):
    flows.summed.dispatch({"items": [1, 2], AWKWARD: AWKWARD}, idempotency_key=" edge\r")
    flows.paced.dispatch({"items": [1, 2]}, idempotency_key='queuety-quoted:"not quoted"')
    failed = flows.summed.dispatch({"items": [1, AWKWARD]})
    pruned = flows.summed.dispatch({"items": [1, "no"]})
    drain()
    half_prune(pruned)
    paused = pause_workflow(flows.summed.dispatch({"items": [4, 5]}))
    waiting = flows.summed.dispatch({"items": [6, 7]})
    before, path = every_row(), dump(tmp_path / f"runs.{extension}")

    flush()
    assert not stored_rows()
    load(path)
    assert every_row() == before and stored_rows()["job"] == Job.objects.count()
    assert Workflow.objects.filter(idempotency_key='queuety-quoted:"not quoted"').exists()
    resume_workflow(paused)
    retry_workflow(failed)
    assert total_of_a_new_run() == 12
    assert [run.wait(0).state["sum"] for run in (paused, waiting)] == [18, 26]
    assert AWKWARD.strip() in Job.objects.get(status="failed").error_message
    check_invariants()


def test_every_text_and_time_field_survives_a_dump():
    for model in apps.get_app_config("django_queuety").get_models():
        for field in model._meta.fields:
            if isinstance(field, models.CharField | models.TextField | models.DateTimeField):
                assert type(field).__module__ == fields.__name__, f"{field} needs a field from models/fields.py"


def test_only_the_dump_holds_hidden_steps(db, django_assert_num_queries):
    run = flows.summed.dispatch({"items": [1]})
    drain()
    assert [step.kind for step in Step.every.all()] == ["for_each", "reducer"]
    assert [step.kind for step in Step.objects.all()] == [step.kind for step in run.steps.all()] == ["for_each"]
    with django_assert_num_queries(3):
        [run] = Workflow.objects.prefetch_related("steps__jobs")
        assert [(step.kind, len(step.jobs.all())) for step in run.steps.all()] == [("for_each", 1)]
    assert run.current_step.kind == "reducer"


def test_a_load_takes_runs_back_to_where_they_were(transactional_db, tmp_path):
    run, pruned = (flows.summed.dispatch({"items": items}) for items in ([1, 2], [3, "no"]))
    before, path = every_row(), dump(tmp_path / "runs.json", "--all")
    drain()
    half_prune(pruned)
    load(path)
    assert every_row() == before and stored_rows() == {"workflow": 2, "step": 2}
    assert total_of_a_new_run() == 12 and run.wait(0).state["sum"] == 6
    check_invariants()


@pytest.mark.parametrize("shift", [0, 1], ids=["run", "step"])
def test_a_load_never_overwrites_another_run(transactional_db, tmp_path, shift):
    run = flows.summed.dispatch({"items": [1]})
    path = dump(tmp_path / "runs.json")
    Workflow.objects.update(id=run.pk + shift, uid="another")
    Step.every.update(workflow=run.pk + shift)
    before = every_row()
    with pytest.raises(IntegrityError, match="its id belongs to another run"):
        load(path)
    assert every_row() == before


def test_a_flush_forgets_an_interrupted_prune(transactional_db):
    flush()
    total_of_a_new_run()
    half_prune(Workflow.objects.get())
    flush()
    assert not stored_rows() and total_of_a_new_run() == 12 and Job.objects.count() == 4


@pytest.mark.postgresql
def test_a_restored_database_runs_and_deletes(empty_database, postgres_server, worker, tmp_path):
    call_command("migrate", verbosity=0)
    total_of_a_new_run()
    live, before = flows.summed.dispatch({"items": [4, 5]}), every_row()
    copy, archive = postgres_server.create_database(f"{connection.settings_dict['NAME']}_copy"), tmp_path / "archive"
    subprocess.run([postgres_server.binaries / "pg_dump", "-Fc", "-f", archive, empty_database], check=True)
    subprocess.run([postgres_server.binaries / "pg_restore", "--exit-on-error", "-d", copy, archive], check=True)
    switch_to(copy.rpartition("/")[2])

    assert every_row() == before
    worker()
    assert [run.wait(PATIENCE).state["sum"] for run in (live, flows.summed.dispatch({"items": [1]}))] == [18, 2]
    sql("DELETE FROM django_queuety_workflow")
    assert stored_rows() == {"worker": 1}


def release_listeners(payload):
    for run in Workflow.objects.filter(name="leaf", status="running"):
        send_event(run, "go", payload, idempotency_key="once")


@pytest.mark.parametrize("extension", ["json", "jsonl", "xml", "yaml"])
def test_trees_events_and_undos_come_back_and_go_on(transactional_db, tmp_path, extension):
    undone, waiting = flows.family.dispatch({"items": [1, "no"]}), flows.clan.dispatch({"items": [[2], [3]]})
    drain()
    cancel_workflow(undone)
    release_listeners(AWKWARD)
    before, path = every_row(), dump(tmp_path / f"runs.{extension}")
    assert undone.undo_status == "running" and InboxEntry.objects.count() > Event.objects.count() == 2

    flush()
    assert not stored_rows()
    load(path)
    assert every_row() == before
    drain()
    assert (waiting.wait(0).status, undone.wait(0).undo_status) == ("completed", "done")
    assert [run.state["go"] for run in Workflow.objects.filter(root_id=waiting.pk, name="leaf")] == [AWKWARD] * 2
    assert sorted(Account.objects.values_list("name", flat=True)) == ["undone 1", "undone no"]
    check_invariants()


def test_a_load_takes_trees_back_to_where_they_were(transactional_db, tmp_path):
    waiting, replacing = flows.listeners.dispatch({"items": [1, 2]}), flows.listeners.dispatch({"items": [3]})
    drain()
    send_event(waiting.children.earliest("pk"), "go", "dumped", idempotency_key="once")
    unstarted = flows.clan.dispatch({"items": [[4], [5]]})
    ahead = workflow("ahead").then(flows.pass_on).for_each("items", flows.leaf).dispatch({"item": [6]})
    before, path = every_row(), dump(tmp_path / "runs.json")

    cancel_workflow(replacing.children.get())
    drain()
    retry_workflow(replacing)
    release_listeners("later")
    drain()
    cancel_workflow(replacing)
    assert replacing.children.count() == 2 and InboxEntry.objects.exists()
    load(path)
    assert every_row() == before

    drain()
    release_listeners("again")
    drain()
    assert {run.wait(0).status for run in (waiting, replacing, unstarted, ahead)} == {"completed"}
    assert [child.state["go"] for child in waiting.children.order_by("pk")] == ["dumped", "again"]
    check_invariants()

"""Real workers, beside rows and statements that the database refuses, and tables that are emptied under them."""

import json
import os
import signal

import pytest
from django.core.management import call_command
from django.db import connection

from django_queuety import retry_workflow, workflow
from django_queuety.models import Job, Step, Worker, Workflow
from django_queuety.reports.runs import run_report
from tests.admin.pages import page_of, text
from tests.support import Probe, wait_until
from tests.workers import acts
from tests.workers.scenes import (
    PATIENCE,
    QUICK,
    another_run_completes,
    completed,
    failures,
    fan_out,
    outputs,
    starts,
)


def overcharge(state):
    raise ValueError("5 € too many")


def bulky(state, item, index):
    return os.urandom(30 * 2**20).hex()


PRICED = workflow("priced", max_attempts=1).then(overcharge)
FINE = workflow("fine").for_each("items", acts.echo)


@pytest.mark.postgresql
def test_a_character_that_the_database_cannot_store_stops_nothing(manage, worker, postgres_server):
    url = postgres_server.create_database("unused").replace("unused", "latin")
    with postgres_server.connect() as server:
        server.execute("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    assert manage("migrate", "django_queuety", database_url=url).wait(PATIENCE) == 0
    worker(database_url=url)
    script = (
        f"from {__name__} import FINE, PRICED; runs = PRICED.dispatch(), FINE.dispatch({{'items': [1]}});"
        "print([(run.wait(30).status, run.error) for run in runs])"
    )
    shell = manage("shell", "--verbosity=0", "--command", script, database_url=url)
    assert shell.wait(PATIENCE) == 0
    error = "Step 'overcharge' failed: ValueError: 5 \\u20ac too many"
    assert shell.log == f"{[('failed', error), ('completed', '')]}\n"


@pytest.mark.postgresql
def test_an_output_that_outlasts_the_statement_timeout_fails_its_own_job(worker):
    command = worker(database={"OPTIONS": {"options": "-c statement_timeout=150"}})
    with connection.cursor() as cursor:  # However fast the machine, this write takes longer.
        cursor.execute(
            "CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql"
            " AS $$ BEGIN PERFORM pg_sleep(1); RETURN NEW; END $$;"
            "CREATE TRIGGER dawdle BEFORE UPDATE ON django_queuety_job FOR EACH ROW"
            " WHEN (octet_length(NEW.stored_output) > 1000000) EXECUTE FUNCTION dawdle()"
        )
        try:
            run = fan_out([0], bulky)
            assert failures(run) == {0: "OutcomeRefused"} and "statement timeout" in run.error
            another_run_completes()
        finally:
            cursor.execute("DROP FUNCTION dawdle CASCADE")
    assert "Lost the database" not in command.log


def test_a_duplicate_key_and_unreadable_rows_fail_only_their_runs(worker):
    clashing, garbled, undefined, fine = (fan_out(["ok"]) for _ in range(4))
    stray = Job.objects.create(id=clashing.steps.get().job_id(0), step=clashing.steps.get(), index=0, stored_item="0")
    Workflow.objects.filter(pk=garbled.pk).update(stored_state="garbled")
    Workflow.objects.filter(pk=undefined.pk).update(definition="")
    command = worker()
    completed(fine)
    assert "the database refused to store it (IntegrityError" in clashing.wait(PATIENCE).error
    assert "stored state cannot be read" in garbled.wait(PATIENCE).error
    assert "stored definition cannot be read" in undefined.wait(PATIENCE).error
    stray.delete()
    completed(retry_workflow(clashing))
    assert "Lost the database" not in command.log and not Worker.objects.get().trouble


def test_a_worker_that_cannot_record_is_not_healthy_and_loses_nothing(worker, manage, probe, admin_client):
    command, run = worker(), fan_out(["gate"])
    probe.wait_for("start")
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE django_queuety_job RENAME COLUMN stored_output TO missing")
        try:
            probe.open()
            troubled = wait_until(Worker.objects.exclude(trouble="").first)
            health = manage("queuety", "health", "--json")
            assert health.wait() == 1 and "cannot record results" in health.log
            answer = json.loads(next(line for line in health.log.splitlines() if line.startswith("{")))
            assert not answer["healthy"] and "stored_output" in answer["troubled"][str(troubled)]
            assert "cannot record" in text(admin_client.get("/admin/django_queuety/worker/"))
            assert "stored_output" in text(admin_client.get(page_of(troubled)))
            assert run_report(Workflow.objects.get(pk=run.pk), with_data=False).reason.code == "worker_trouble"
        finally:
            cursor.execute("ALTER TABLE django_queuety_job RENAME COLUMN missing TO stored_output")
    completed(run)
    wait_until(Worker.objects.filter(trouble="").exists)
    assert starts(probe, run) == {0: 1} and "Lost the database" not in command.log


def named_gate(state, item, index):
    Probe.current().note("start", item=item)
    Probe.current().block(item)
    Probe.current().note("end", item=item)
    return item


@pytest.mark.parametrize("atomic", [False, pytest.param(True, marks=pytest.mark.postgresql)])
def test_a_result_from_before_a_flush_is_refused_though_the_ids_are_the_same(worker, probe, atomic):
    call_command("flush", interactive=False)
    worker()
    old = fan_out(["old"], named_gate, atomic=atomic)
    probe.wait_for("start", item="old")
    old_step = old.steps.get().pk
    call_command("flush", interactive=False)
    new = fan_out(["new"], named_gate, atomic=atomic)
    probe.wait_for("start", item="new")
    assert (new.pk, new.steps.get().pk) == (old.pk, old_step)
    probe.open("old")
    probe.wait_for("end", item="old")
    another_run_completes()
    probe.open("new")
    assert outputs(new) == ["new"]
    with pytest.raises(Workflow.DoesNotExist):
        old.wait(PATIENCE)


def nothing(state):
    return None


def test_a_worker_keeps_no_ids_from_before_a_flush(worker):
    call_command("flush", interactive=False)
    worker()
    flow = workflow("twice").then(nothing).then(nothing)
    for count in (3, 12):
        runs = [flow.dispatch() for _ in range(count)]
        assert {run.wait(PATIENCE).status for run in runs} == {"completed"}
        call_command("flush", interactive=False)


def kill_the_worker(state, item, index):
    acts.note("start")
    if item == "culprit":
        os.kill(os.getppid(), signal.SIGKILL)
    Probe.current().block(os.getppid())


def test_a_job_that_kills_its_whole_worker_is_the_only_one_to_fail(worker, probe):
    run = fan_out(["culprit", "slow", "slow", "slow"], kill_the_worker, fail_fast=False)
    deaths = 0
    while Workflow.objects.get(pk=run.pk).is_live:
        command = worker(queuety={"WORKER_TIMEOUT": 0.5}, ready=False)

        def has_ended(command=command):
            """The slow jobs end only once they have a worker that the culprit is not on."""
            running = set(
                Job.objects.filter(status="running", worker_id__in=_ids(command)).values_list("index", flat=True)
            )
            if running and 0 not in running:
                probe.open(command.pid)
            return not command.alive or not Workflow.objects.get(pk=run.pk).is_live

        wait_until(has_ended)
        deaths += not command.alive
    assert failures(run) == {0: "WorkerLost"} and deaths <= 10
    assert run.state["out"]["succeeded"] == 3


def _ids(command):
    return Worker.objects.filter(pid=command.pid).values("pk")


def linger_once(state, item, index):
    """Its first attempt ignores the deadline."""
    acts.note("start")
    if Probe.current().count("start", run=acts.current_job.workflow_id) == 1:
        acts.own_gate()
    acts.note("end")


def test_a_def_branch_past_its_deadline_never_overlaps_its_retry(worker, probe):
    worker("--processes", 2, "--grace", 600)
    neighbours = fan_out(["gate"] * 2)  # They keep the process of the overdue job from being killed.
    probe.wait_for("start", 2)
    run = fan_out([0], linger_once, deadline=1, concurrency=1)
    assert failures(run) == {0: "DeadlineExceeded"}
    retry_workflow(run)
    another_run_completes()
    assert starts(probe, run) == {0: 1} and Step.objects.get(workflow=run).busy
    probe.open(0)
    wait_until(lambda: not Step.objects.get(workflow=run).stopping)
    if run.wait(PATIENCE).status == "failed":  # On a slow machine the retry's own deadline has passed meanwhile.
        retry_workflow(run)
    completed(run)
    assert [event["event"] for event in probe.events(run=run.pk)] == ["start", "end", "start", "end"]
    probe.open()
    completed(neighbours)


def test_the_admin_names_a_job_that_blocks_its_loop(worker, probe, admin_client):
    worker(queuety=QUICK)
    run = fan_out(["block_loop"], acts.async_branch)
    blocked = wait_until(Worker.objects.exclude(stored_blockers="").first)
    sentence = f"Branch 0 of “fan” in run {run.pk} blocks its event loop: tests.workers.acts.async_branch does not"
    assert sentence in text(admin_client.get(page_of(blocked)))
    assert sentence in text(admin_client.get(page_of(run)))
    probe.open("never")
    completed(run)
    wait_until(Worker.objects.filter(stored_blockers="").exists)

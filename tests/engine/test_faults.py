"""A refused write, an unreadable row or a bug stays with its run."""

import pytest
from django.db import OperationalError, ProgrammingError, connection

from django_queuety import InvalidTransition, cancel_workflow, retry_workflow, workflow
from django_queuety.engine import faults
from django_queuety.engine.messages import End
from django_queuety.kinds.for_each import ForEach
from django_queuety.models import Attempt, Job, Step, Workflow
from tests.admin.pages import page_of, text
from tests.engine.driver import BROKEN, branch, cleanup, reports_for, single
from tests.support.refusals import MESSAGE, refusing

AMPLE = 1000


def fan_out(name="good", **options):
    return workflow(name, max_attempts=1).for_each("items", branch, "found", **options)


def crowd(count=5):
    return [fan_out().dispatch({"items": [0, 0]}) for _ in range(count)]


def finish(worker, leases=()):
    while leases := worker.settle(reports_for(leases), slots=AMPLE).leases:
        pass


def statuses(runs):
    return {Workflow.objects.get(pk=run.pk).status for run in runs}


def test_a_refused_output_fails_its_own_job_and_says_why(driver):
    worker, others = driver(), crowd()
    run = fan_out(fail_fast=False).dispatch({"items": [0] * 9})
    reports = reports_for(worker.tick(slots=AMPLE).leases)
    [outcomes] = [found for found in reports.values() if len(found) == 9]
    outcomes[6] = outcomes[6]._replace(payload="13")
    with refusing(Job, "UPDATE", "NEW.stored_output = '13'"):
        assert not worker.settle(reports, slots=AMPLE).unrecorded
    run.refresh_from_db()
    [failure] = run.state["found"]["failures"]
    assert (failure["index"], failure["error_type"], run.state["found"]["succeeded"]) == (6, "OutcomeRefused", 8)
    assert MESSAGE in run.error and statuses(others) == {"completed"} and not worker.engine.faults.trouble
    retry_workflow(run)
    finish(worker)
    assert statuses([run]) == {"completed"}


def test_an_error_whose_characters_are_refused_is_kept_with_escapes(driver):
    worker, run = driver(), fan_out().dispatch({"items": [0]})
    with refusing(Attempt, "INSERT", "NEW.error_message = '5 €'"):
        worker.settle(reports_for(worker.tick(slots=1).leases, End.FAILED, BROKEN._replace(message="5 €")))
    run.refresh_from_db()
    assert run.error.endswith("Broken: 5 \\u20ac")


@pytest.mark.parametrize("mode", ["all", "first_success"])
def test_a_refused_next_step_fails_the_run_and_a_retry_runs_no_job_again(driver, mode):
    worker, others = driver(), crowd()
    run = fan_out(mode=mode).then(single, name="refused").on_failure(cleanup).dispatch({"items": [0] * 3})
    with refusing(Step, "INSERT", "NEW.name = 'refused'"):
        finish(worker)
    run.refresh_from_db()
    assert (run.status, run.cleanup, statuses(others)) == ("failed", "", {"completed"})
    assert "the database refused" in run.error and MESSAGE in run.error
    retry_workflow(run)
    assert [lease.assignment.name for lease in worker.settle(slots=AMPLE).leases] == ["refused"]


@pytest.mark.parametrize("rate_limit", [None, "1000000/s"])
@pytest.mark.parametrize("slots", [1, AMPLE])
def test_a_refused_claim_fails_its_run_and_blocks_no_line(driver, slots, rate_limit):
    worker, others = driver(), crowd(2)
    run = fan_out(rate_limit=rate_limit).dispatch({"items": [13]})
    others += crowd(2)
    with refusing(Job, "INSERT", "NEW.stored_item = '13'"):
        leases = []
        while leases := worker.settle(reports_for(leases), slots=slots).leases:
            pass
    assert (statuses([run]), statuses(others)) == ({"failed"}, {"completed"})
    retry_workflow(run)
    finish(worker)
    assert statuses([run]) == {"completed"}


def test_a_bug_that_one_run_trips_fails_that_run_and_is_logged(driver, monkeypatch, caplog):
    settle = ForEach.settle
    monkeypatch.setattr(ForEach, "settle", lambda *given: settle(*given) if given[1].run.name == "good" else 1 / 0)
    worker, others, run = driver(), crowd(), fan_out("bad").dispatch({"items": [0]})
    finish(worker)
    run.refresh_from_db()
    assert (run.status, statuses(others)) == ("failed", {"completed"}) and "ZeroDivisionError" in run.error
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


@pytest.mark.parametrize(
    ("model", "damage", "said"),
    [
        (Workflow, {"stored_state": "no tab here"}, "stored state cannot be read"),
        (Workflow, {"definition": "{not json"}, "stored definition cannot be read"),
        (Workflow, {"definition": '{"options":{},"steps":[],"on_failure":null}'}, "has no 'for_each' step"),
        (Step, {"kind": "from_the_future"}, "has no 'from_the_future' step"),
        (Step, {"leases": "[1"}, "leases cannot be read"),
    ],
    ids=["state", "definition", "no steps", "kind", "leases"],
)
def test_an_unreadable_row_fails_its_run_which_can_still_be_shown_and_cancelled(
    driver, admin_client, model, damage, said
):
    run, others = fan_out().dispatch({"items": [0] * 3}), crowd()
    leases = driver().tick(slots=2).leases
    model._base_manager.filter(**{"pk" if model is Workflow else "workflow": run.pk}).update(**damage)
    finish(driver(), leases)
    run.refresh_from_db()
    assert (run.status, statuses(others), run.current_step.busy) == ("failed", {"completed"}, False)
    assert said in run.error
    assert "failed:" in text(admin_client.get(page_of(run)))
    assert admin_client.get("/admin/django_queuety/workflow/").status_code == 200
    if "leases" not in damage:
        with pytest.raises(InvalidTransition, match=said):
            retry_workflow(run)
    assert cancel_workflow(run).status == "cancelled"


def test_a_run_that_cannot_even_be_failed_is_set_aside_until_it_can(driver, monkeypatch):
    worker, run, others = driver(), fan_out().dispatch({"items": [0]}), crowd()
    leases = worker.tick(slots=AMPLE).leases
    with refusing(Step, "UPDATE", f"NEW.workflow_id = {run.pk}"):
        tick = worker.settle(reports_for(leases), slots=AMPLE)
        assert (statuses([run]), statuses(others)) == ({"running"}, {"completed"})
        assert MESSAGE in worker.engine.faults.trouble and tick.contended is None
    later = faults.monotonic_us() + 10**8
    monkeypatch.setattr(faults, "monotonic_us", lambda: later)
    assert not worker.settle(tick.unrecorded).unrecorded
    assert (statuses([run]), worker.engine.faults.trouble) == ({"completed"}, "")


def test_an_error_that_is_about_no_run_fails_none(driver):
    worker, runs = driver(), crowd()
    reports = reports_for(worker.tick(slots=AMPLE).leases)
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE django_queuety_job RENAME TO elsewhere")
        try:
            with pytest.raises((ProgrammingError, OperationalError)):
                worker.tick(reports)
        finally:
            cursor.execute("ALTER TABLE elsewhere RENAME TO django_queuety_job")
    worker.tick(reports)
    assert statuses(runs) == {"completed"}


@pytest.mark.parametrize(("model", "event"), [(Job, "UPDATE"), (Attempt, "INSERT")])
def test_an_outcome_that_is_refused_in_every_form_holds_up_no_other_run(driver, model, event):
    worker, run = driver(), fan_out().dispatch({"items": [0]})
    reports = reports_for(worker.tick(slots=AMPLE).leases, End.FAILED, BROKEN)
    with refusing(model, event, f"NEW.step_id = {run.steps.get().pk}"):
        others = crowd()
        tick = worker.settle(reports, slots=AMPLE)
        tick = worker.settle(tick.unrecorded | reports_for(tick.leases), slots=AMPLE)
    assert (statuses([run]), statuses(others)) == ({"failed"}, {"completed"})
    assert worker.engine.faults.trouble.startswith(f"Run {run.pk}: the database refused")
    worker.engine.faults = faults.Faults()
    assert not worker.settle(tick.unrecorded, slots=AMPLE).unrecorded


def test_on_failure_gets_its_error_although_a_retry_has_let_the_step_succeed(driver):
    worker, run = driver(), fan_out().then(single).on_failure(cleanup).dispatch({"items": [0]})
    reports = reports_for(worker.tick(slots=AMPLE).leases)
    with refusing(Job, "UPDATE", "NEW.id > 0"):
        unrecorded = worker.settle(reports).unrecorded
    retry_workflow(run)
    worker.engine.faults = faults.Faults()
    [lease] = worker.settle(unrecorded, slots=AMPLE).leases
    assert lease.assignment.name == "on_failure" and MESSAGE in lease.assignment.argument


def test_a_run_that_has_lost_its_step_is_not_said_to_be_gone(driver):
    run = fan_out().dispatch({"items": [0]})
    Step.every.filter(workflow=run).delete()
    with pytest.raises(Workflow.DoesNotExist, match="has lost its step rows"):
        cancel_workflow(run)
    run.delete()

"""What a waiting run says, and waking it."""

from datetime import UTC, datetime

import pytest
from django.contrib.admin.models import LogEntry

from django_queuety import pause_workflow, wake_workflow, workflow
from django_queuety.models import Workflow
from django_queuety.reports.runs import run_report
from tests.admin import flows, trees
from tests.admin.flows import finished
from tests.admin.pages import labels, listed, notices, page_of, text, url

pytestmark = pytest.mark.django_db

NO_WORKER = " No worker is running: it needs one, on any queue, to go on."


def reason(run):
    return run_report(Workflow.objects.get(pk=run.pk)).reason


def dispatch_each_wait():
    timed = workflow("timed").wait_for_event("paid", timeout=5430, on_timeout="publish").then(flows.publish)
    return [
        trees.NAP.dispatch(),
        timed.dispatch(),
        trees.review(timeout=5430).dispatch(),
        workflow("dated").sleep(until_key="at").dispatch({"at": datetime(2090, 1, 2, 12, tzinfo=UTC)}),
        workflow("parent").then(trees.review()).dispatch(),
    ]


def test_each_wait_says_for_what_and_until_when_and_needs_no_worker_on_its_queue(worker):
    runs = dispatch_each_wait()
    assert [reason(run).code for run in runs] == ["sleep", "event", "approval", "sleep", "no_worker"]
    assert [str(reason(run)).endswith(NO_WORKER) for run in runs] == [True, True, False, True, True]
    assert "(in 1 h 30 min)" in str(reason(runs[0])) and "the state's “at”" in str(reason(runs[3]))

    worker("--queues", "elsewhere")
    for run in runs:
        flows.wait_for(run, running=1)
    asleep, event, approval, dated, parent = (str(reason(run)) for run in runs)
    assert asleep.startswith("It sleeps until ") and asleep.endswith("(in 1 h 30 min).")
    assert event.startswith("It waits for the event “paid”. At ") and event.endswith("the run goes to “publish”.")
    assert approval.startswith("It waits for a person to approve or reject “review”. At ")
    assert approval.endswith("(in 1 h 30 min) it times out, and the run fails.")
    assert dated.startswith("It sleeps until 2090-01-02") and parent == "It waits for 1 child run."
    assert "until it is resumed. It sleeps until " in str(reason(pause_workflow(runs[0])))


def test_a_wait_that_has_run_out_needs_a_worker(admin_client):
    run = trees.review(timeout=0.000001).dispatch()
    assert reason(run).code == "no_worker" and "Its time ran out at" in str(reason(run))
    assert "Approve" not in labels(admin_client.get(page_of(run)))


def test_a_wait_is_no_running_job(admin_client):
    run = finished(workflow("pay").wait_for_event("paid", timeout=600), {})
    job, jobs = run.steps.get().jobs.get(), url("job", "changelist")
    assert listed(admin_client.get(jobs, {"status": "running"})) == []
    assert listed(admin_client.get(jobs, {"status": "pending"})) == [job]
    assert "paid waiting Run" in text(admin_client.get(page_of(job)))
    card = text(admin_client.get(page_of(run)))
    assert (
        "paid waiting event" in card
        and "event=paid timeout=10 min" in card
        and "queue=" not in card
        and "max_attempts" not in card
    )
    assert "It waits for the event “paid”." in text(admin_client.get(url("workflow", "changelist")))


def test_wake_asks_first_acts_on_post_and_is_logged(admin_client, staff):
    run = trees.NAP.dispatch()
    assert labels(admin_client.get(page_of(run)))[0] == "Wake workflow"
    question = admin_client.get(page_of(run, "wake"))
    assert "It sleeps until" in text(question)
    assert staff("view_workflow", "approve_workflow").post(page_of(run, "wake")).status_code == 403
    assert staff("operate_workflow", enforce_csrf_checks=True).post(page_of(run, "wake")).status_code == 403
    assert run.steps.count() == 1

    form = dict(question.context["hidden"])
    answer = admin_client.post(page_of(run, "wake"), form, follow=True)
    assert notices(answer) == [f"Woke {run}."] and "Wake workflow" not in labels(answer)
    assert "it is not asleep" in notices(admin_client.post(page_of(run, "wake"), form, follow=True))[0]
    assert [entry.change_message for entry in LogEntry.objects.all()] == ["Woken from “doze”."]


def test_an_old_confirmation_cannot_end_a_later_sleep(admin_client):
    run = workflow("twice").sleep(600).sleep(600).dispatch()
    form = dict(admin_client.get(page_of(run, "wake")).context["hidden"])
    wake_workflow(run)
    assert "changed since you were asked" in notices(admin_client.post(page_of(run, "wake"), form, follow=True))[0]
    assert Workflow.objects.get().status == "running"

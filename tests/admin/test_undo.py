"""Undo progress and failures, and retrying failed undos."""

import pytest

from django_queuety import cancel_workflow, workflow
from django_queuety.models import Job, Step
from django_queuety.testing import drain
from tests.admin import trees
from tests.admin.flows import SECRET, finished
from tests.admin.pages import labels, links, listed, notices, page_of, text, url
from tests.support.probe import Probe
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


def outlast(state, item, index):
    probe = Probe.current()
    if index == 0:
        probe.wait_for("started")
        return "won"
    probe.note("started")
    probe.block()
    return "too late"


def test_a_cancelled_run_shows_its_undoing_from_start_to_end(admin_client, probe):
    run = finished(trees.TRIP, {"hotels": ["inn", "stubborn", "lodge"]})
    assert "The steps that have an undo are undone" in text(admin_client.get(page_of(run, "cancel")))
    cancel_workflow(run)
    page = admin_client.get(page_of(run))
    assert "being undone, newest step first. Undos: 0 of 3 succeeded. 1 more step has yet to be undone." in text(page)
    assert page.context["live"] and labels(page) == ["History"]
    assert "until its undos have ended" in notices(admin_client.post(page_of(run, "delete"), follow=True))[0]

    drain()
    page = admin_client.get(page_of(run))
    assert "cancelled undo failed" in text(page) and labels(page) == ["Retry workflow", "Delete", "History"]
    assert "only partly undone. Undos: 2 of 3 succeeded, 1 failed. 1 more step" in text(page)
    assert "1 undo PermanentError" in text(page) and "Sample: book (undo)[1]" in text(page)
    assert "nothing will undo the rest" in text(admin_client.get(page_of(run, "delete")))
    question = text(admin_client.get(page_of(run, "retry")))
    assert "This runs 1 failed undo again, then goes on undoing." in question and "The run stays cancelled." in question
    assert listed(admin_client.get(url("workflow", "changelist"), {"undo": "failed"})) == [run]

    probe.open("fixed")
    data = {"action": "retry_selected", "_selected_action": run.pk, "post": "yes"}
    assert notices(admin_client.post(url("workflow", "changelist"), data, follow=True)) == ["Runs retried: 1."]
    drain()
    page = admin_client.get(page_of(run))
    assert "The run has been undone. Undos: 4 of 4 succeeded." in text(page)
    assert not page.context["live"] and labels(page) == ["Delete", "History"] and "Earlier visits" not in text(page)


def test_the_failed_undo_of_a_loser_can_be_retried_on_a_completed_run(admin_client, probe):
    flow = workflow("race").for_each(
        "hotels", trees.refuse_some, undo=trees.unbook, mode="quorum", quorum=2, concurrency=1
    )
    run = finished(flow, {"hotels": ["inn", "stubborn", "lodge"]})
    shown = text(admin_client.get(page_of(run)))
    assert "completed undo failed" in shown and "Not every loser of a race is undone." in shown
    assert "runs 1 failed undo again, and nothing else." in shown and shown.count("Winner") == 1

    undo, undone = Step.every.get(kind="undo_each").jobs.get(), run.steps.get().jobs.get(index=1)
    page = admin_client.get(page_of(undo))
    assert undo.index == 0 and page.context["title"] == "refuse_some (undo)[1]"
    assert page_of(undone) in links(page) and page.context["values"] == []
    probe.open("fixed")
    admin_client.post(page_of(run, "retry"))
    drain()
    assert "The losers of a race have been undone." in text(admin_client.get(page_of(run)))


def test_a_run_that_is_undone_when_it_fails_offers_no_retry(admin_client):
    run = finished(
        workflow("once", undo_on_failure=True).for_each("hotels", trees.book, undo=trees.unbook), {"hotels": ["full"]}
    )
    page = admin_client.get(page_of(run))
    assert "so it cannot be retried" in text(page) and "Retry workflow" not in labels(page)


def test_a_failed_undo_is_followed_down_a_tree_and_retried_from_its_root(admin_client, probe):
    root = trees.cancelled(trees.TRIPS, {"trips": [["inn"], ["stubborn"]]})
    leg = root.children.order_by("pk").last()
    page = admin_client.get(page_of(root))
    assert "A retry runs the failed undos of 1 child run again, then goes on undoing." in text(page)
    assert page_of(leg) in page.context["failures"][0]["child"] and f"{SECRET} keeps the booking" in text(page)
    assert f"For the whole tree, retry run {root.pk}." in text(admin_client.get(page_of(leg.children.get(), "retry")))
    probe.open("fixed")
    admin_client.post(page_of(root, "retry"))
    drain()
    assert "The run has been undone." in text(admin_client.get(page_of(root)))


def test_a_late_output_is_not_shown_as_a_success(admin_client, worker, probe):
    run = (
        workflow("race")
        .for_each("hotels", outlast, undo=trees.unbook, mode="first_success")
        .dispatch({"hotels": [1, 2]})
    )
    worker()
    run.wait(30)
    assert "That waits for handlers which have yet to end." in text(admin_client.get(page_of(run)))
    probe.open()
    late = wait_until(Job.objects.filter(stored_output='"too late"').first)
    assert "Late output, kept for its undo 'too late'" in text(admin_client.get(page_of(late)))
    assert "Late output: 'too late'" in text(admin_client.get(url("job", "changelist")))


def test_a_loop_s_old_job_says_that_its_output_is_gone(admin_client):
    run = finished(workflow("loop").then(trees.grow).then(trees.idle), {})
    first, *_, latest, empty = (text(admin_client.get(page_of(step.jobs.get()))) for step in run.steps.all())
    assert ["no longer kept" in page for page in (first, latest, empty)] == [True, False, False]


def test_deleting_a_failed_run_warns_of_the_undos_that_it_abandons(admin_client, failed_run):
    run = finished(trees.TRIP, {"hotels": ["full"] * 6})
    assert "deleting it abandons them. To have them run, cancel it first." in text(
        admin_client.get(page_of(run, "delete"))
    )
    assert "abandons" not in text(admin_client.get(page_of(failed_run, "delete")))
    selection = {"action": "delete_selected", "_selected_action": [run.pk]}
    assert "cancel it first" in text(admin_client.post(url("workflow", "changelist"), selection))

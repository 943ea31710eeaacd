"""The list of approvals, an approver's page, and deciding."""

import re

import pytest
from django.contrib.admin.models import LogEntry
from django.db.models import F
from django.test import Client

from django_queuety import approve_workflow, cancel_workflow, pause_workflow, workflow
from django_queuety.exceptions import InvalidTransition
from django_queuety.testing import drain
from tests.admin import flows, trees
from tests.admin.flows import MARKUP, SECRET, finished
from tests.admin.pages import crawl, labels, links, listed, notices, page_of, text, url

pytestmark = pytest.mark.django_db

STATE = {"draft": "Dear all,\nit is done.", "private": SECRET}


def approval(run, view="change"):
    return url("approval", view, run.steps.filter(kind="approval").last().pk)


def fresh(run):
    run.refresh_from_db()
    return run


def test_an_approver_needs_no_other_right_and_sees_only_what_is_shown(staff):
    run, client = finished(trees.review(show=["draft", "absent"]), STATE), staff("approve_workflow")
    pages = crawl(client, "/admin/")
    assert {approval(run, view) for view in ("change", "approve", "reject")} <= pages.keys()
    assert {response.status_code for response in pages.values()} == {200}
    assert not any(SECRET in response.content.decode() for response in pages.values())
    for view in ("change", "approve", "reject"):
        shown = text(pages[approval(run, view)])
        assert "Publish this? draft Dear all, it is done. absent The state has no such key." in shown
    assert client.get(page_of(run)).status_code == 403
    assert fresh(run).current_step.name == "review"

    answer = client.post(approval(run, "approve"), {"comment": " Fine\r\nby me "}, follow=True)
    assert notices(answer) == [f"Approved “review” of {run}."] and "Nothing waits for your decision." in text(answer)
    decision = fresh(run).state["review"]
    assert (decision["approved"], decision["by"], decision["comment"]) == (True, "user-0", "Fine\nby me")
    entry = LogEntry.objects.get()
    assert (entry.get_edited_object(), entry.change_message) == (run, "Approved “review”.")
    closed = text(client.get(approval(run)))
    assert "it has already been decided" in closed and "Dear all" not in closed
    assert page_of(run) in links(client.get("/admin/")) and client.get(page_of(run)).url == approval(run)
    assert staff("change_group").get(page_of(run)).status_code == 403


def test_a_step_s_own_permission_replaces_the_general_one(staff, admin_client):
    general, own = finished(trees.review(), STATE), finished(trees.review(permission=trees.OWN_PERMISSION), STATE)
    for client, allowed in [
        (staff("approve_workflow"), [general]),
        (staff("change_group"), [own]),
        (staff("view_workflow", "view_workflow_data", "operate_workflow"), []),
        (admin_client, [general, own]),
    ]:
        assert [step.workflow for step in listed(client.get(url("approval", "changelist")))] == allowed
        assert (url("approval", "changelist") in links(client.get("/admin/"))) == bool(allowed)
        for run in (general, own):
            for view in ("change", "live", "approve", "reject"):
                assert client.get(approval(run, view)).status_code == (200 if run in allowed else 403)
            assert run in allowed or client.post(approval(run, "approve")).status_code == 403
    assert "Approve" not in labels(staff("view_workflow", "approve_workflow").get(page_of(own)))
    assert notices(staff("change_group").post(approval(own, "reject"), follow=True)) == [f"Rejected “review” of {own}."]
    assert [fresh(run).status for run in (general, own)] == ["running", "cancelled"]


def test_deciding_needs_a_staff_login_and_a_csrf_token(staff):
    run = finished(trees.review(), STATE)
    outsiders = [Client(), staff("approve_workflow", is_staff=False)]
    for client in [*outsiders, staff("approve_workflow", enforce_csrf_checks=True)]:
        for view in ("approve", "reject"):
            response = client.post(approval(run, view))
            assert response.status_code == 403 or response.url.startswith("/admin/login/")
    assert [client.get(url("approval", "changelist")).status_code for client in outsiders] == [302, 302]
    assert "review" not in fresh(run).state


def test_no_other_step_can_be_opened_as_an_approval(staff, failed_run):
    response = staff("approve_workflow").get(url("approval", "change", failed_run.steps.first().pk), follow=True)
    assert "There is no approval" in notices(response)[0]


def test_an_old_page_cannot_decide_a_later_approval(admin_client):
    run = finished(trees.review().then(trees.again), {"back_to": "review"})
    old = approval(run, "reject")
    approve_workflow(run)
    drain()
    assert notices(admin_client.post(old, follow=True)) == [f"Nothing was done to {run}: it has already been decided."]
    assert fresh(run).status == "running" and approval(run, "reject") != old and not LogEntry.objects.exists()


def test_the_run_s_page_leads_to_a_decision_and_back(admin_client):
    run = finished(trees.review(on_reject="tidy").then(flows.publish, name="tidy"), STATE)
    page, address = admin_client.get(page_of(run)), f"{approval(run, 'reject')}?back=run"
    assert "Publish this?" in text(page) and address in links(page)
    assert "The run goes to the step “tidy”." in text(admin_client.get(address))
    assert admin_client.post(address).url == page_of(run)
    assert fresh(run).current_step.name == "tidy"


def test_a_rejection_that_cancels_says_what_follows(admin_client):
    run = finished(workflow("risky").then(flows.publish, undo=trees.unpublish).wait_for_approval("review"), {})
    assert "cancels the run, for good. The steps that have an undo" in text(admin_client.get(approval(run, "reject")))


@pytest.mark.parametrize("comment", ["x" * 2001, "a\0b"], ids=["long", "NUL"])
def test_a_comment_that_cannot_be_kept_decides_nothing(admin_client, comment):
    run = finished(trees.review(), STATE)
    assert admin_client.post(approval(run, "approve"), {"comment": comment}).context["form"].errors
    assert "review" not in fresh(run).state


def behind_an_undo():
    """As a worker leaves a run whose key belongs to one that is still being undone."""
    flow = workflow("keyed").wait_for_approval("review").then(flows.publish, undo=trees.unpublish).wait_for_event("end")
    earlier = approve_workflow(flow.dispatch(unique_key="one"))
    drain()
    cancel_workflow(earlier)
    run = flow.dispatch(unique_key="one")
    run.steps.update(served_us=F("served_us") + 1)
    return run


@pytest.mark.parametrize(
    "start",
    [
        lambda: trees.review().dispatch(),
        lambda: trees.review().dispatch(delay=600),
        lambda: trees.review(timeout=0.000001).dispatch(),
        lambda: finished(trees.review(timeout=0.000001), {}),
        lambda: trees.review().then(flows.publish, undo=trees.unpublish).dispatch(unique_key="one"),
        behind_an_undo,
        lambda: pause_workflow(trees.review().dispatch()),
        lambda: pause_workflow(finished(trees.review(), {})),
        lambda: cancel_workflow(finished(trees.review(), {})),
    ],
    ids=["new", "delayed", "overdue", "timed out", "keyed", "behind an undo", "paused unseen", "paused", "cancelled"],
)
def test_an_approval_is_offered_exactly_when_the_engine_takes_a_decision(admin_client, start):
    run = start()
    is_listed = bool(listed(admin_client.get(url("approval", "changelist"))))
    has_buttons = ["Approve" in labels(admin_client.get(address)) for address in (page_of(run), approval(run))]
    try:
        is_taken = bool(approve_workflow(run))
    except InvalidTransition:
        is_taken = False
    assert [is_listed, *has_buttons] == [is_taken] * 3


@pytest.mark.parametrize(("timeout", "why"), [(600, "already been decided"), (0.000001, "timed out")])
def test_a_closed_approval_says_how_it_ended(admin_client, timeout, why):
    run = finished(trees.review(timeout=timeout, on_timeout="publish"), {})
    admin_client.post(approval(run, "approve"), follow=True)
    assert why in admin_client.get(approval(run)).context["closed"]


def test_shown_keys_are_found_in_a_huge_state_and_in_a_large_aggregate(staff):
    flow = flows.fan_out().wait_for_approval("review", show=["middle", "each_results", "after"])
    state = {"before": "x" * 300_000, "middle": [7, 8], "after": "y" * 300_000, "items": [f"n{n}" for n in range(600)]}
    response = staff("approve_workflow").get(approval(finished(flow, state)))
    shown = text(response)
    assert "middle [7, 8]" in shown and "'succeeded': 600" in shown and "'output': 'n49'" in shown
    assert shown.count("Only the start of this value is shown.") == 2 and len(response.content) < 50_000


def test_users_text_stays_text(admin_client):
    odd = f"{MARKUP}\0\ud800{{0}}%s"
    child = trees.review(MARKUP, prompt=odd, show=[MARKUP, "item"])
    flow = workflow(MARKUP).for_each("items", child, name=MARKUP, input_keys=[MARKUP])
    run = finished(flow, {"items": [odd], MARKUP: [odd]})
    finished(workflow("event").wait_for_event(MARKUP), {})
    assert text(admin_client.get(approval(run.children.get()))).count(MARKUP + r"\x00\ud800{0}%s") == 3
    pages = crawl(admin_client, url("workflow", "changelist"))
    pages["refused"] = admin_client.post(approval(run.children.get(), "approve"), {"comment": f"</textarea>{MARKUP}\0"})
    for address, response in pages.items():
        assert not re.search(r"<script(?![^>]* src=\"/)|<[^>]* (on\w+|style)=", response.content.decode()), address


@pytest.mark.parametrize(("view", "outcome"), [("approve", "approved"), ("reject", "rejected")])
def test_a_run_s_page_gives_the_decision_but_keeps_who_and_why_as_data(staff, admin_client, view, outcome):
    run = finished(trees.review(), {})
    admin_client.post(approval(run, view), {"comment": f"{SECRET} {MARKUP}"})
    assert f"“review” was {outcome} by admin. {SECRET} {MARKUP}" in text(admin_client.get(page_of(run)))
    shown = text(staff("view_workflow").get(page_of(run)))
    assert f"“review” was {outcome}." in shown and SECRET not in shown and "by admin" not in shown


def test_a_visit_is_taken_as_a_form_gives_it():
    run = finished(trees.review(), {})
    with pytest.raises(TypeError, match="visit must be an int or its digits, not 'one'"):
        approve_workflow(run, visit="one")
    with pytest.raises(InvalidTransition, match="that of visit 1, not 2"):
        approve_workflow(run, visit="2")
    assert approve_workflow(run, visit="1").state["review"]["approved"]


def test_a_run_s_page_warns_of_a_permission_that_does_not_exist(admin_client):
    run = finished(trees.review(permission="auth.chnage_group"), {})
    assert "No permission “auth.chnage_group” exists" in text(admin_client.get(page_of(run)))

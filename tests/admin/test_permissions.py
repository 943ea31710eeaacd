import re

import pytest
from django.contrib.admin.models import LogEntry
from django.test import Client

from django_queuety import pause_workflow
from django_queuety.models import Workflow
from tests.admin import flows
from tests.admin.flows import MARKUP, SECRET, finished
from tests.admin.pages import crawl, listed, page_of, text, url

pytestmark = pytest.mark.django_db

EVERYTHING = ("view_workflow", "operate_workflow", "delete_workflow", "view_workflow_data")


@pytest.mark.parametrize("who", ["anonymous", "not staff", "view only", "no CSRF token"])
def test_only_an_operator_can_act(who, staff, failed_run):
    client = {
        "anonymous": Client,
        "not staff": lambda: staff(*EVERYTHING, is_staff=False),
        "view only": lambda: staff("view_workflow", "view_workflow_data"),
        "no CSRF token": lambda: staff(*EVERYTHING, enforce_csrf_checks=True),
    }[who]()
    running, paused = (flows.fan_out().dispatch({"items": [1]}) for _ in range(2))
    pause_workflow(paused)
    attempts = {"retry": failed_run, "delete": failed_run, "pause": running, "cancel": running, "resume": paused}
    for verb, run in attempts.items():
        response = client.post(page_of(run, verb), {"post": "yes"})
        assert response.status_code == 403 or response.url.startswith("/admin/login/"), verb
    for verb in ("retry", "cancel", "delete"):
        data = {"action": f"{verb}_selected", "_selected_action": failed_run.pk, "post": "yes"}
        client.post(url("workflow", "changelist"), data)
    assert [run.status for run in Workflow.objects.order_by("id")] == ["failed", "running", "paused"]
    assert not LogEntry.objects.exists()


def test_pages_need_a_view_permission(staff, failed_run):
    step = failed_run.steps.first()
    addresses = [page_of(row, view) for row in (failed_run, step, step.jobs.get()) for view in ("change", "live")]
    addresses += [url(model, "changelist") for model in ("workflow", "step", "job")]
    blind, viewer = staff("view_workflow_data"), staff("view_workflow")
    for address in addresses:
        assert [client.get(address).status_code for client in (Client(), blind, viewer)] == [302, 403, 200], address
    assert viewer.get(url("worker", "changelist")).status_code == 403
    assert viewer.get(page_of(failed_run)).context["buttons"] == []


def test_rows_are_read_only_even_for_a_superuser(admin_client, failed_run):
    step = failed_run.steps.first()
    for row in (failed_run, step, step.jobs.get()):
        assert admin_client.post(page_of(row), {"status": "completed"}).status_code == 403
        assert admin_client.get(url(row._meta.model_name, "add")).status_code == 403
        assert row == failed_run or admin_client.post(page_of(row, "delete"), {"post": "yes"}).status_code == 403


def test_no_data_reaches_any_page_without_its_permission(staff, admin_client):
    finished(flows.indexer(), {"count": 3, "timeouts": [1]})
    hopeless = finished(flows.fan_out(), {SECRET: 1})
    client = staff("view_workflow", "operate_workflow", "delete_workflow")
    pages = crawl(client, url("workflow", "changelist"))
    pages |= {f"{address} live": client.get(address.replace("/change/", "/live/")) for address in list(pages)}
    pages["refusal"] = client.post(page_of(hopeless, "retry"), follow=True)
    assert [address for address, response in pages.items() if SECRET in response.content.decode()] == []
    # The same walk finds it for someone who may see it.
    seen = crawl(admin_client, url("workflow", "changelist"))
    leaks = {address.split("/")[3] for address, response in seen.items() if SECRET in response.content.decode()}
    assert leaks == {"workflow", "step", "job"}


def test_data_cannot_be_guessed_through_searches_or_lookups(staff, failed_run):
    client, step = staff("view_workflow"), failed_run.steps.get(name="fetch")
    for model, query in [("job", {"step": step.pk}), ("job", {}), ("step", {}), ("workflow", {})]:
        assert listed(client.get(url(model, "changelist"), {**query, "q": SECRET})) == []
    assert [job.index for job in listed(client.get(url("job", "changelist"), {"step": step.pk, "q": 4}))] == [4]
    for model, column in [
        ("workflow", "stored_state"),
        ("workflow", "error"),
        ("step", "error"),
        ("job", "stored_item"),
    ]:
        assert client.get(url(model, "changelist"), {f"{column}__contains": SECRET}).status_code == 400


def test_users_text_stays_text_and_nothing_is_inline(admin_client):
    flow = flows.workflow(MARKUP).for_each("items", flows.echo, name=MARKUP, queue=MARKUP)
    flow = flow.for_each("items", flows.quote, max_attempts=1)
    odd = f"{MARKUP}\0\ud800{{0}}%s"
    run = finished(flow, {"items": [odd], odd: odd, MARKUP: 1}, idempotency_key=MARKUP, unique_key=MARKUP)
    flow.dispatch({"items": [odd]})
    assert MARKUP + r"\x00\ud800{0}%s" in text(admin_client.get(page_of(run)))
    for address, response in crawl(admin_client, url("workflow", "changelist")).items():
        page = response.content.decode()
        assert not re.search(r"<script(?![^>]* src=\"/)|<[^>]* (on\w+|style)=", page), address

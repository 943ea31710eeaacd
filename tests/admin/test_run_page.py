from datetime import timedelta

import pytest

from django_queuety import cancel_workflow, workflow
from tests.admin import flows
from tests.admin.flows import SECRET, finished
from tests.admin.pages import crawl, listed, page_of, text, url

pytestmark = pytest.mark.django_db


def test_a_failed_run_shows_its_counts_causes_and_what_a_retry_does(admin_client, failed_run):
    response = admin_client.get(page_of(failed_run))
    shown = text(response)
    assert "Total 10 Succeeded 6 Failed 4 Superseded 0 Running 0 Waiting 0" in shown
    assert "A retry runs 4 failed branches, keeps 6 results." in shown
    assert "Winner Branch #0 (only the first success: every branch counts)" in shown
    assert "publish then · not visited" in shown
    groups = response.context["failures"]
    assert [(group["error_type"], group["count"]) for group in groups] == [("TimeoutError", 3), ("ValueError", 1)]
    assert "in fetch" in groups[0]["place"] and "raise TimeoutError" in groups[0]["traceback"]
    assert [job.index for job in listed(admin_client.get(groups[0]["jobs_url"]))] == [1, 4, 7]


def test_a_race_shows_its_winner_and_a_lane_for_each_branch(admin_client):
    flow = workflow("race").then(flows.plan)
    flow = flow.for_each("pages", flows.fetch, mode="quorum", quorum=2, concurrency=1, max_attempts=1)
    response = admin_client.get(page_of(finished(flow, {"count": 5, "timeouts": [0]})))
    shown = text(response)
    assert "quorum of 2" in shown and "Total 5 Succeeded 2 Failed 1 Superseded 2" in shown
    assert f"Winner Branch #1 Item '{SECRET}-page-1' Output {{'title': '{SECRET}-title-1'}}" in shown
    lanes = response.context["steps"][1]["timeline"]["rows"]
    assert [[shape[0] for shape in lane["shapes"]] for lane in lanes] == [["failed"], *[["succeeded"]] * 2, [], []]
    assert [lane["index"] for lane in lanes if lane["won"]] == ["1"]


def test_every_option_is_shown_under_its_own_name(admin_client):
    options = {
        "concurrency": 4,
        "rate_limit": "50/s",
        "rate_key": "api",
        "max_failures": "50%",
        "fail_fast": False,
        "batch_size": 2,
        "stream_results": True,
        "atomic": True,
        "priority": 7,
        "queue": "bulk",
    }
    flow = flows.fan_out(**options, deadline=timedelta(minutes=90), timeout=30, retry_on=KeyError, backoff=[1, 60])
    run = flow.on_failure(flows.clean_up).dispatch({"items": list(range(8))}, unique_key="only", idempotency_key="once")
    shown = text(admin_client.get(page_of(run)))
    expected = [f"{name}={value}" for name, value in options.items()]
    expected += ["deadline=1 h 30 min", "timeout=30 s", "retry_on=[KeyError]", "backoff=[1.0 s, 1 min]"]
    expected += ["Failures tolerated 2", "Deadline", "Unique key only", "Idempotency key once", "flows.clean_up"]
    assert [words for words in expected if words not in shown] == []


def test_jumps_and_visits_are_counted_over_the_whole_run(admin_client):
    response = admin_client.get(page_of(finished(flows.LOOP, {"laps": 15})))
    shown = text(response)
    assert "review jumped to publish 14 times" in shown and "15 visits" in shown and "jumped here from review" in shown
    assert "Earlier visits: 10" in shown
    assert [card["visit"] for card in response.context["steps"]] == list(range(11, 31))


def test_a_job_page_has_its_item_and_every_failed_attempt(admin_client):
    run = finished(flows.indexer(max_attempts=11), {"count": 2, "timeouts": [0]})
    bad, good = run.steps.get(name="fetch").jobs.all()
    assert f"Output {{'title': '{SECRET}-title-1'}}" in text(admin_client.get(page_of(good)))
    first, second = (admin_client.get(page_of(bad), {"attempts": page}) for page in (1, 2))
    assert f"Item '{SECRET}-page-0'" in text(first) and "11 failed attempts" in text(first)
    attempts = first.context["attempts"] + second.context["attempts"]
    assert [attempt["number"] for attempt in attempts] == list(range(11, 0, -1))


def test_a_poll_leaves_out_the_state_that_the_page_has(admin_client):
    run = flows.fan_out().dispatch({"items": ["needle"]})
    assert "needle" in text(admin_client.get(page_of(run, "live"), headers={"X-Queuety-Revision": "0"}))
    assert "needle" not in text(
        admin_client.get(page_of(run, "live"), headers={"X-Queuety-Revision": str(run.revision)})
    )


def test_every_link_leads_to_a_page_for_every_kind_of_run(admin_client, signal_log, settings):
    settings.USE_THOUSAND_SEPARATOR, settings.USE_TZ, settings.LANGUAGE_CODE = True, False, "de"
    finished(flows.indexer().on_failure(flows.clean_up), {"count": 1, "bad_reducer": True})
    finished(workflow("both").parallel([flows.publish, flows.plan]), {"count": 1})
    finished(flows.fan_out(stream_results=True), {"items": []})
    finished(flows.fan_out(), {"no items": 1})
    finished(flows.fan_out(mode="quorum", quorum=3), {"items": [1]})
    cancel_workflow(flows.fan_out().dispatch({"items": [1]}))
    flows.fan_out().dispatch({"items": [1]}, delay=60)
    pages = crawl(admin_client, url("workflow", "changelist"))
    assert len(pages) > 60
    assert {address for address, response in pages.items() if response.status_code != 200} <= {
        address
        for address in pages
        if address.endswith("/retry/?")  # Some are refused, with a message.
    }

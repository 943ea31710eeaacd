"""The buttons, the bulk actions and deleting."""

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.db import connection, models
from django.test.utils import CaptureQueriesContext

from django_queuety import cancel_workflow, retry_workflow
from django_queuety.admin import bulk
from django_queuety.models import Attempt, Job, Step, Workflow
from django_queuety.testing import drain
from tests.admin import flows, trees
from tests.admin.flows import finished
from tests.admin.pages import notices, page_of, text, url

pytestmark = pytest.mark.django_db


def statuses(*runs):
    return [Workflow.objects.filter(pk=run.pk).values_list("status", flat=True).first() for run in runs]


def act(client, action, runs, **more):
    data = {"action": action, "_selected_action": [run.pk for run in runs], **more}
    return client.post(url("workflow", "changelist"), data, follow=True)


def test_each_button_shows_when_it_applies_acts_on_post_and_is_logged(admin_client, failed_run):
    for verb, offered, after in [
        ("retry", ["Retry workflow", "Cancel workflow"], "running"),
        ("pause", ["Pause workflow", "Cancel workflow"], "paused"),
        ("resume", ["Resume workflow", "Cancel workflow"], "running"),
        ("cancel", ["Pause workflow", "Cancel workflow"], "cancelled"),
    ]:
        assert [button.label for button in admin_client.get(page_of(failed_run)).context["buttons"]] == offered
        before = statuses(failed_run)
        assert "No, take me back" in text(admin_client.get(page_of(failed_run, verb)))
        assert statuses(failed_run) == before
        assert admin_client.post(page_of(failed_run, verb)).url == page_of(failed_run)
        assert statuses(failed_run) == [after]
    history = text(admin_client.get(page_of(failed_run, "history")))
    for line in ("Retried: runs 4 failed branches, keeps 6 results.", "Paused.", "Resumed.", "Cancelled."):
        assert line in history


def test_the_confirmation_counts_branches_that_have_no_row(admin_client):
    run = finished(flows.indexer(fail_fast=True, max_attempts=1, concurrency=1), {"count": 1500, "timeouts": [2]})
    assert "runs 1 failed and 1,497 missing branches, keeps 2 results" in text(admin_client.get(page_of(run, "retry")))


def test_the_confirmation_knows_when_only_the_reducer_failed(admin_client):
    run = finished(flows.indexer(), {"count": 3, "bad_reducer": True})
    assert "runs only the reducer of “fetch”, keeps 3 results" in text(admin_client.get(page_of(run, "retry")))


def test_a_double_click_and_a_stale_page_get_a_message(admin_client, failed_run):
    admin_client.post(page_of(failed_run, "retry"), follow=True)
    again = admin_client.post(page_of(failed_run, "retry"), follow=True)
    assert notices(again) == [f"Nothing was done to {failed_run}: it is running."]
    assert LogEntry.objects.count() == 1
    missing = url("workflow", "retry", failed_run.pk + 1)
    assert admin_client.get(missing).status_code == 404
    assert "It may have been deleted" in notices(admin_client.post(missing, follow=True))[0]


@pytest.mark.parametrize("verb", ["retry", "cancel", "delete"])
@pytest.mark.parametrize("in_bulk", [False, True])
def test_a_confirmation_of_an_earlier_failure_does_nothing(admin_client, failed_run, verb, in_bulk):
    address = url("workflow", "changelist") if in_bulk else page_of(failed_run, verb)

    def ask():
        page = act(admin_client, f"{verb}_selected", [failed_run]) if in_bulk else admin_client.get(address)
        return dict(page.context["hidden"], post="yes")

    old = ask()
    retry_workflow(failed_run)
    drain()
    [said] = notices(admin_client.post(address, old, follow=True))
    assert said.startswith(f"Nothing was done to {failed_run}: it has changed since you were asked.")
    assert statuses(failed_run) == ["failed"] and not LogEntry.objects.exists()
    admin_client.post(address, ask())
    assert statuses(failed_run) != ["failed"]


@pytest.mark.parametrize(("verb", "after"), [("pause", "paused"), ("cancel", "cancelled")])
def test_a_run_that_has_only_progressed_can_still_be_stopped(admin_client, worker, probe, verb, after):
    run = flows.workflow("two").then(flows.publish).for_each("items", flows.hold).dispatch({"items": [1, 2]})
    form = dict(admin_client.get(page_of(run, verb)).context["hidden"])
    worker()
    flows.wait_for(run, name="hold", succeeded=1, running=1)
    assert notices(admin_client.post(page_of(run, verb), form, follow=True)) == [f"{after.capitalize()} {run}."]
    assert statuses(run) == [after]


def test_skipped_runs_are_named_up_to_a_limit(admin_client, monkeypatch):
    monkeypatch.setattr(bulk, "_MOST_NAMED", 2)
    hopeless = [finished(flows.fan_out(), {"no items": 1}) for _ in range(3)]
    live = [flows.fan_out().dispatch({"items": [1]}) for _ in range(3)]
    named = f"3 runs are skipped, because they are running: #{live[0].pk}, #{live[1].pk} and 1 more."
    assert named in text(act(admin_client, "retry_selected", hopeless + live))
    said = notices(act(admin_client, "retry_selected", hopeless + live, post="yes"))
    assert (said[0], said[3:]) == (named, [f"Also skipped: #{hopeless[2].pk}."])


def test_a_retry_that_cannot_help_says_why(admin_client):
    hopeless = finished(flows.fan_out(), {"no items": 1})
    assert "No job could help" in notices(admin_client.post(page_of(hopeless, "retry"), follow=True))[0]
    displaced = finished(flows.indexer(), flows.BROKEN, unique_key="site")
    holder = flows.indexer().dispatch({"count": 1}, unique_key="site")
    assert f"Run {holder.pk} is live" in notices(admin_client.post(page_of(displaced, "retry"), follow=True))[0]
    assert statuses(hopeless, displaced) == ["failed", "failed"]


def test_bulk_retry_of_a_mixed_selection_reports_what_it_skipped(admin_client, failed_run):
    runs = [failed_run, finished(flows.fan_out(), {"no items": 1}), finished(flows.fan_out(), {"items": [1]})]
    assert "This applies to 2 runs." in text(act(admin_client, "retry_selected", runs))
    assert statuses(*runs) == ["failed", "failed", "completed"]
    done, wrong_status, hopeless = notices(act(admin_client, "retry_selected", runs, post="yes"))
    assert (done, wrong_status) == ("Runs retried: 1.", f"1 run is skipped, because it is completed: #{runs[2].pk}.")
    assert hopeless.startswith(f"Run {runs[1]} was not retried. No job could help")
    assert statuses(*runs) == ["running", "failed", "completed"]


def test_a_selection_across_pages_is_taken_oldest_first_up_to_a_limit(admin_client, monkeypatch):
    monkeypatch.setattr(bulk, "MOST_RUNS", 2)
    runs = [flows.fan_out().dispatch({"items": [1]}) for _ in range(3)]
    question = act(admin_client, "cancel_selected", runs[-1:], select_across="1", index="0")
    answer = admin_client.post(url("workflow", "changelist"), dict(question.context["hidden"], post="yes"), follow=True)
    assert "Repeat the action for the other 1." in notices(answer)[1]
    assert statuses(*runs) == ["cancelled", "cancelled", "running"]


@pytest.mark.django_db(transaction=True)
def test_each_run_has_its_own_transaction_under_atomic_requests(admin_client, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    runs = [flows.fan_out().dispatch({"items": [1]}) for _ in range(3)]
    with CaptureQueriesContext(connection) as queries:
        admin_client.post(
            url("workflow", "changelist"),
            {"action": "cancel_selected", "_selected_action": [run.pk for run in runs], "post": "yes"},
        )
    assert [query["sql"] for query in queries].count("COMMIT") == 3
    assert [int(entry.object_id) for entry in LogEntry.objects.order_by("id")] == [run.pk for run in runs]


def test_deleting_a_run_loads_none_of_its_jobs(admin_client, failed_run):
    with CaptureQueriesContext(connection) as queries:
        assert "deleted for good" in text(admin_client.get(page_of(failed_run, "delete")))
        assert statuses(failed_run) == ["failed"]
        admin_client.post(page_of(failed_run, "delete"))
    assert not [query for query in queries if query["sql"].startswith("SELECT") and "queuety_job" in query["sql"]]
    assert [rows.count() for rows in (Workflow.objects, Step.every, Job.objects, Attempt.objects)] == [0] * 4
    assert LogEntry.objects.get().is_deletion()


def test_a_run_with_work_left_cannot_be_deleted(admin_client, failed_run, signal_log):
    live = flows.fan_out().dispatch({"items": [1]})
    signalling = cancel_workflow(flows.fan_out().dispatch({"items": [1]}))
    assert "btn-delete" not in admin_client.get(page_of(live)).content.decode()
    assert "is live" in notices(admin_client.post(page_of(live, "delete"), follow=True))[0]
    said = notices(act(admin_client, "delete_selected", [failed_run, live, signalling], post="yes"))
    assert said[:2] == ["Runs deleted: 1.", f"1 run is skipped, because it is running: #{live.pk}."]
    assert said[2].startswith(f"Run {signalling} was not deleted")
    assert statuses(failed_run, live, signalling) == [None, "running", "cancelled"]
    drain()
    assert notices(act(admin_client, "delete_selected", [signalling], post="yes")) == ["Runs deleted: 1."]


@pytest.fixture
def order_model(transactional_db):
    """A project's model that cascades from runs, and is on the admin site."""

    class Order(models.Model):
        run = models.ForeignKey(Workflow, models.CASCADE)

        class Meta:
            app_label = "app"

    with connection.schema_editor() as editor:
        editor.create_model(Order)
    url("workflow", "changelist")  # Loads the URLs first, so that they keep none of this model's.
    admin.site.register(Order)
    yield Order
    admin.site.unregister(Order)
    with connection.schema_editor() as editor:
        editor.delete_model(Order)
    del apps.all_models["app"]["order"]
    apps.clear_cache()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("of_a_child", [False, True])
def test_deleting_a_run_needs_the_permission_for_rows_that_cascade(order_model, staff, admin_client, of_a_child):
    failed_run = finished(trees.ingest(), {"documents": ["bad"]})
    order_model.objects.create(run=failed_run.children.get() if of_a_child else failed_run)
    refused = staff("view_workflow", "delete_workflow").post(page_of(failed_run, "delete"), follow=True)
    assert "rows that you may not delete" in notices(refused)[0]
    assert (statuses(failed_run), order_model.objects.count()) == (["failed"], 1)
    admin_client.post(page_of(failed_run, "delete"))
    assert (statuses(failed_run), order_model.objects.count()) == ([None], 0)

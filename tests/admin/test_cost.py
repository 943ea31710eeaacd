"""A page's queries do not grow with the tables, and its size does not grow with the run."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_queuety.models import Step
from tests.admin import flows, trees
from tests.admin.flows import finished
from tests.admin.pages import page_of, url

pytestmark = pytest.mark.django_db


def addresses(run):
    step = run.steps.filter(name="fetch").last()
    return [
        *(page_of(run, view) for view in ("change", "live", "retry", "delete")),
        *(url(model, "changelist") for model in ("workflow", "step", "job", "worker")),
        page_of(step),
        page_of(step.jobs.filter(status="failed").first()),
        page_of(run.steps.first().jobs.get()),
        f"{url('job', 'changelist')}?step={step.pk}&q=page",
        f"{url('job', 'changelist')}?run={run.pk}&status=failed",
    ]


def measure(client, pages):
    costs = []
    for address in pages:
        with CaptureQueriesContext(connection) as queries:
            response = client.get(address)
        assert response.status_code == 200 and len(response.content) < 300_000, address
        costs.append(len(queries))
    return costs


def test_queries_are_the_same_for_a_small_site_and_a_large_one(admin_client):
    flow = flows.workflow("long").then(flows.plan).then(flows.publish).for_each("few", flows.echo).then(flows.review)
    flow = flow.for_each("pages", flows.fetch, max_attempts=1, fail_fast=False)
    small = measure(admin_client, addresses(finished(flow, {"count": 3, "timeouts": [1], "laps": 1, "few": [1]})))

    for _ in range(60):
        flows.indexer().dispatch({"count": 2, "timeouts": [0]})
    state = {"count": 3000, "timeouts": list(range(1, 600)), "refusals": [700], "laps": 30, "few": list(range(40))}
    large = measure(admin_client, addresses(finished(flow, state | {"ballast": "x" * 2_000_000})))
    assert max(small) <= 20
    # The step's page draws a timeline for three branches, and none for three thousand.
    assert [more - fewer for more, fewer in zip(large, small, strict=True) if more != fewer] == [-2]


def test_no_page_selects_a_whole_state_item_or_output(admin_client, failed_run, probe):
    pages = addresses(failed_run) + tree_addresses(2)
    with CaptureQueriesContext(connection) as queries:
        for address in pages:
            admin_client.get(address)
    selected = [query["sql"].replace('("django_queuety_', "(").split(" FROM ")[0] for query in queries]
    columns = ('workflow"."stored_state"', 'job"."stored_item"', 'job"."stored_output"')
    assert [sql for sql in selected if any(f' "django_queuety_{column}' in sql for column in columns)] == []


def tree_addresses(width):
    """The pages of a failed tree, of one whose undoing has failed, and of an approval, each about this wide."""
    failed = finished(trees.ingest(fail_fast=False), {"documents": ["ok", "bad"] * width})
    waiting = finished(trees.ingest(), {"documents": ["ask"] * width})
    undone = trees.cancelled(trees.TRIPS, {"trips": [["inn", "stubborn"]] * width})
    undo = Step.every.get(workflow=undone, kind="undo_each")
    child, asked = failed.children.last(), waiting.children.last().current_step
    return [
        *(page_of(run, view) for run in (failed, undone) for view in ("change", "live", "retry", "delete")),
        *(page_of(row) for row in (waiting, asked.workflow, asked, asked.jobs.get(), child, failed.current_step)),
        page_of(undo.jobs.last()),
        *(url("approval", view, asked.pk) for view in ("change", "approve")),
        *(url(model, "changelist") for model in ("workflow", "approval")),
        f"{url('workflow', 'changelist')}?parent={waiting.pk}",
        f"{url('job', 'changelist')}?step={undo.pk}",
    ]


def test_queries_are_the_same_for_a_small_tree_and_a_large_one(admin_client, probe):
    small = measure(admin_client, tree_addresses(2))
    assert measure(admin_client, tree_addresses(30)) == small and max(small) <= 25

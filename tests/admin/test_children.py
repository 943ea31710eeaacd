"""A tree of runs: the links down and up, and what each button says of it."""

import pytest

from django_queuety import pause_workflow, workflow
from django_queuety.models import Workflow
from django_queuety.testing import drain
from tests.admin import trees
from tests.admin.flows import SECRET, finished
from tests.admin.pages import crawl, labels, links, listed, notices, page_of, text, url

pytestmark = pytest.mark.django_db


@pytest.fixture
def root():
    """It has failed. Its children are completed, held at an approval, and failed; two have not started."""
    run = finished(trees.ingest(concurrency=2), {"documents": ["ok", "ask", "bad", "later", "last"]})
    assert [child.status for child in children(run)] == ["completed", "paused", "failed"]
    return run


def children(run):
    return list(run.children.order_by("pk"))


def test_a_parent_shows_its_children_and_the_causes_of_their_failures(admin_client, root):
    done, held, failed = children(root)
    page = admin_client.get(page_of(root))
    shown = text(page)
    assert "Total 5 Succeeded 1 Failed 1 Superseded 0 Held 1 Waiting 2" in shown
    assert f"[0] {done} completed [1] {held} held sign It is held until its parent, run {root.pk}," in shown
    assert f"[2] {failed} failed read Step 'read' failed: PermanentError: {SECRET} is unreadable" in shown
    assert "1 child run PermanentError" in shown and "in read" in shown and "max_attempts" not in shown
    assert {page_of(child) for child in children(root)} <= links(page)
    assert page_of(failed) in page.context["failures"][0]["child"]

    step = root.steps.get()
    jobs = admin_client.get(url("job", "changelist"), {"step": step.pk, "status": "running"})
    assert [job.index for job in listed(jobs)] == [1] and page_of(held) in links(jobs)
    branch = admin_client.get(page_of(step.jobs.get(index=2)))
    assert f"Child run {failed} failed" in text(branch) and "Attempts failed" not in text(branch)


def test_a_retry_of_a_parent_speaks_of_children_and_keeps_its_word(admin_client, root):
    promise = "resumes 1 failed child run, releases 1 held child run, starts 2 missing child runs, keeps 1 result"
    assert f"This {promise}. A failed child goes on where" in text(admin_client.get(page_of(root, "retry")))
    assert notices(admin_client.post(page_of(root, "retry"), follow=True)) == [f"Retried {root}."]
    assert "It waits for 4 child runs. No worker is running: it needs one" in text(admin_client.get(page_of(root)))


def test_a_child_links_up_and_offers_only_what_can_work(admin_client):
    top = finished(workflow("top").then(trees.ingest()), {"documents": ["ask", "bad"]})
    [middle] = children(top)
    held, failed = children(middle)
    page = admin_client.get(page_of(failed))
    assert f"Parent {middle} Branch #1 Root {top}" in text(page)
    assert {page_of(top), page_of(middle), page_of(middle.steps.get().jobs.get(index=1))} <= links(page)
    assert f"It is a child run. Retry run {top.pk}, at the top of its tree" in text(page)
    assert labels(page) == ["Cancel workflow", "History"]
    assert labels(admin_client.get(page_of(held))) == ["Approve", "Reject", "Cancel workflow", "History"]
    assert "resumes 1 failed child run, keeps the state" in text(admin_client.get(page_of(top)))

    for run, verb, why in [(failed, "retry", top), (failed, "delete", top), (held, "resume", middle)]:
        [said] = notices(admin_client.post(page_of(run, verb), follow=True))
        assert f"run {why.pk}" in said
    assert [run.status for run in children(middle)] == ["paused", "failed"]


def test_the_list_shows_roots_unless_asked(admin_client, root):
    def runs(**query):
        return listed(admin_client.get(url("workflow", "changelist"), query))

    below = children(root)[::-1]
    assert runs() == runs(status__exact="failed") == [root]
    assert runs(parent="any") == [*below, root] and runs(parent=root.pk) == below
    assert runs(parent=root.pk, status__exact="failed") == runs(q=str(below[0])) == below[:1]
    assert "Child runs are not listed." in text(admin_client.get(url("workflow", "changelist"), {"q": "document"}))
    assert admin_client.get(url("workflow", "changelist"), {"parent": "x"}).url.endswith("?e=1")


def test_a_wide_step_shows_its_first_failed_and_unfinished_children(admin_client):
    run = finished(trees.ingest(fail_fast=False), {"documents": ["ok"] * 10 + ["ask", "bad"] * 10})
    page = admin_client.get(page_of(run))
    assert [int(child["index"]) for child in page.context["steps"][0]["children"]] == list(range(10, 22))
    assert f"{url('workflow', 'changelist')}?parent={run.pk}" in links(page)
    assert "Time left" not in text(page)  # Nobody can tell when its children will be approved.
    assert "child runs are cancelled too" in text(admin_client.get(page_of(run, "cancel")))


def test_a_child_that_was_also_paused_by_itself_says_that_it_stays_held(admin_client):
    run = finished(trees.ingest(), {"documents": ["ask"]})
    child = pause_workflow(run.children.get())
    pause_workflow(run)
    drain()
    assert "The run is paused, and also held" in text(admin_client.get(page_of(child)))
    assert f"It stays held until run {run.pk} is resumed" in text(admin_client.get(page_of(child, "resume")))


def test_deleting_a_root_takes_its_tree(admin_client):
    run = finished(trees.ingest(), {"documents": ["ok", "ok"]})
    assert "with any child runs" in text(admin_client.get(page_of(run, "delete")))
    admin_client.post(page_of(run, "delete"))
    assert not Workflow.objects.exists()


def test_a_tree_that_is_partly_deleted_can_only_be_deleted(admin_client):
    run = finished(trees.ingest(), {"documents": ["bad"]})
    Workflow.objects.filter(pk=run.pk).update(hold="deletion")
    page = admin_client.get(page_of(run))
    assert "It is partly deleted." in text(page) and labels(page) == ["Delete", "History"]
    assert "it is partly deleted" in notices(admin_client.post(page_of(run, "cancel"), follow=True))[0]
    assert notices(admin_client.post(page_of(run, "delete"), follow=True)) == [f"Deleted {run}."]


def test_no_data_of_a_tree_a_wait_or_an_undo_reaches_a_page_without_its_permission(staff, root, probe):
    trees.cancelled(trees.TRIP, {"hotels": ["stubborn"]})
    finished(trees.review(), {"draft": SECRET})
    pages = crawl(staff("view_workflow", "operate_workflow", "delete_workflow"), url("workflow", "changelist"))
    assert page_of(children(root)[2]) in pages
    assert [address for address, response in pages.items() if SECRET in response.content.decode()] == []
    assert [address for address, response in pages.items() if response.status_code >= 400] == []

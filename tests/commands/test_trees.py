"""Child runs, waits and undos in `status` and `list`, and the subcommands that end a wait."""

import io
import shlex
import sys

import pytest
from django.apps import apps
from django.core.management import CommandError

from django_queuety import cancel_workflow, reject_workflow, workflow
from django_queuety.testing import drain
from tests.admin import trees
from tests.admin.flows import finished
from tests.commands.test_runs import NASTY

PAYMENT = workflow("payment").wait_for_event("paid in full", result_key="paid", timeout=600)


def state_of(run):
    drain()
    run.refresh_from_db()
    return run.state


def suggested(text, label):
    """The arguments of the command that a line of `status` gives."""
    [line] = [line for line in text.splitlines() if line.startswith(label)]
    return shlex.split(line.split("`")[1].removeprefix("manage.py queuety "))


def test_a_parent_shows_its_children_and_a_child_its_parent(queuety):
    root = finished(trees.ingest(), {"documents": ["ok", "ask", "bad"]})
    done, held, failed = root.children.order_by("pk")
    text = " ".join(queuety("status", root.pk).split())
    assert f"0 {done.pk} document completed publish 1 {held.pk} document held sign It is held" in text
    assert f"Branch 2 (run {failed.pk}): " in text and "resumes 1 failed child run, releases 1 held child run" in text
    found = queuety("status", root.pk, "--json")
    assert [child["id"] for child in found["steps"][0]["children"]] == [done.pk, held.pk, failed.pk]
    assert (found["failures"][0]["child_id"], found["step"]["queue"]) == (failed.pk, None)

    text = queuety("status", failed.pk)
    assert f"Parent: run {root.pk}, branch 2\n" in text and f"Retry: It is a child run. Retry run {root.pk}," in text
    found = queuety("status", held.pk, "--json")
    assert (found["parent_id"], found["root_id"], found["reason"]["code"]) == (root.pk, root.pk, "held")


def test_list_shows_roots_unless_asked(queuety):
    root = finished(trees.ingest(), {"documents": ["ok", "ask"]})
    below = list(root.children.order_by("-pk").values_list("pk", flat=True))

    def ids(*arguments):
        return [run["id"] for run in queuety("list", "--json", *arguments)]

    assert (ids(), ids("--children"), ids("--parent", root.pk)) == ([root.pk], [*below, root.pk], below)
    assert f"document (child of {root.pk})" in queuety("list", "--children")
    assert queuety("list", "--name", "document") == "Only child runs match. Add --children to see them.\n"
    with pytest.raises(CommandError, match="does not exist"):
        queuety("list", "--parent", 10**19 - 1)


def test_a_wait_is_counted_as_waiting_and_status_says_how_to_end_it(queuety):
    run = finished(PAYMENT, {})
    [found] = queuety("list", "--json")
    assert (found["step"]["running"], found["step"]["waiting"], found["reason"]["code"]) == (0, 1, "event")
    assert (found["wait"]["for"], found["wait"]["event"]) == ("event", "paid in full")
    assert found["wait"]["until"] > found["created_at"]
    assert "it times out, and the run fails." in queuety("list")
    text = queuety("status", run.pk)
    assert "--payload JSON" in text
    assert queuety(*suggested(text, "Send:")) == f"Sent 'paid in full' to run {run.pk}, with the payload null.\n"
    text = queuety("status", run.pk)
    assert "Unread events: 1 x 'paid in full'\n" in text and "Send:" not in text
    assert queuety("status", run.pk, "--json")["unread_events"] == {"paid in full": 1}
    assert state_of(run) == {"paid": None} and "Unread" not in queuety("status", run.pk)


@pytest.mark.parametrize("source", ["flag", "file", "windows file", "standard input"])
def test_an_event_carries_any_json_value_once(queuety, tmp_path, monkeypatch, source):
    run, text, file = PAYMENT.dispatch(), '["Zoë", 1.5]', tmp_path / "payload.json"
    file.write_text(text, encoding="utf-16" if source == "windows file" else "utf-8")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    given = {"flag": ("--payload", text), "standard input": ("--payload-file", "-")}.get(
        source, ("--payload-file", file)
    )
    send = ("send-event", run.pk, "paid in full", "--idempotency-key", "delivery-1")
    assert queuety(*send, *given, "--json") == {"id": run.pk, "event": "paid in full", "sent": True}
    assert queuety(*send, "--payload", "2").startswith("Nothing was sent")
    assert state_of(run) == {"paid": ["Zoë", 1.5]}


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["paid in ful"], "Did you mean 'paid in full'"),
        (["paid in full", "--payload", "{'a': 1}"], "--payload is not valid JSON"),
        (["paid in full", "--payload", " "], "--payload is empty"),
        (["paid in full", "--payload", '{"a": 1, "a": 2}'], "appears twice"),
        (["paid in full", "--payload", "-"], "use --payload-file"),
        (["paid in full", "--payload", "1", "--payload-file", "-"], "not both"),
        (["paid in full", "--payload-file", "no/such/file"], "Cannot read no/such/file"),
        (["paid in full", "--idempotency-key", ""], "idempotency_key is empty. For no key, leave it out"),
        (["paid in full", "--payload", "yes"], "A string needs its own quotes"),
        (["paid in full", "--payload", "@p.json"], "use --payload-file"),
    ],
)
def test_a_bad_event_is_refused_with_its_cause(queuety, arguments, error):
    run = PAYMENT.dispatch()
    with pytest.raises(CommandError, match=error):
        queuety("send-event", run.pk, *arguments)
    assert not run.events.exists()


def test_approve_and_reject(queuety):
    run = finished(trees.review(prompt=NASTY).then(trees.again), {"draft": [NASTY], "back_to": "review"})
    text = queuety("status", run.pk)
    assert text.replace("\n", "").isprintable() and "\nRun 1 (fan)" not in text and "Shown, state['draft']:" in text
    found = queuety("status", run.pk, "--json")
    assert (found["wait"]["prompt"], found["wait"]["visit"], found["shown"]) == (NASTY, 1, {"draft": [NASTY]})

    first = suggested(text, "Decide:")
    queuety(*first, "--by", "zoë", "--comment", "Fine")
    assert [state_of(run)["review"][key] for key in ("approved", "by", "comment")] == [True, "zoë", "Fine"]
    with pytest.raises(CommandError, match="that of visit 4, not 1"):
        queuety(*first)
    assert queuety("reject", run.pk, "--json")["status"] == "cancelled"
    with pytest.raises(CommandError, match="no open approval"):
        queuety("approve", run.pk)


def test_wake(queuety):
    run = workflow("nap").sleep(600).dispatch()
    assert queuety(*suggested(queuety("status", run.pk), "Wake:")) == f"Run {run.pk} (nap) is completed.\n"
    with pytest.raises(CommandError, match="not asleep"):
        queuety("wake", run.pk)


def test_a_failed_undo_is_shown_and_retried(queuety, probe):
    run = trees.cancelled(trees.TRIP, {"hotels": ["inn", "stubborn"]})
    text = queuety("status", run.pk)
    assert "Undo: The run is only partly undone." in text and "1 x PermanentError in book (undo)" in text
    assert "cancelled (undo failed)" in queuety("list", "--undo", "failed")
    undo = queuety("status", run.pk, "--json")["undo"]
    assert [undo[key] for key in ("status", "total", "succeeded", "failed", "visits_left")] == ["failed", 2, 1, 1, 1]
    assert queuety(*suggested(text, "Retry:")) == f"Run {run.pk} (trip) is cancelled. Its undos are running.\n"


def test_watch_waits_for_the_undos(queuety, worker):
    run = cancel_workflow(finished(trees.TRIP, {"hotels": ["inn"]}))
    worker()
    assert "Undo: The run has been undone." in queuety("status", run.pk, "--watch")


def test_a_rejection_shows_in_the_child_and_in_its_parent(queuety):
    root = finished(trees.ingest(fail_fast=False), {"documents": ["ask", "ask", "bad"]})
    rejected, cancelled, _ = root.children.order_by("pk")
    reject_workflow(rejected, by="ann", comment=NASTY + "x" * 50_000)
    cancel_workflow(cancelled)
    drain()
    text = queuety("status", rejected.pk)
    assert "Decision: “sign” was rejected by ann.\n" in text and text.replace("\n", "").isprintable()
    decision = queuety("status", rejected.pk, "--json")["steps"][-1]["decision"]
    assert (decision["approved"], decision["by"]) == (False, "ann") and decision["comment"].startswith(NASTY)
    assert "Decision" not in queuety("status", cancelled.pk)

    text = queuety("status", root.pk)
    assert f"Run {rejected.pk} was cancelled, because its approval 'sign' was rejected." in text
    assert "1 x WorkflowCancelled in document, at approval sign\n" in text
    assert "1 x WorkflowCancelled in document, at step sign\n" in text
    assert "resumes 1 failed child run, replaces 2 cancelled or undone child runs with new ones, keeps" in text


def test_nothing_retries_a_tolerated_child_and_cancelling_it_undoes_its_work(queuety):
    leg = workflow("leg").then(trees.hotels_of).for_each("hotels", trees.book, undo=trees.unbook)
    root = finished(workflow("tour").for_each("legs", leg, max_failures=1), {"legs": [["inn"], ["inn", "full"]]})
    child = root.children.get(status="failed")
    advice = f"nothing will retry it: run {root.pk} no longer waits for it. Cancelling it undoes its work."
    assert root.status == "completed" and advice in queuety("status", child.pk)
    with pytest.raises(CommandError, match=advice):
        queuety("retry", child.pk)
    queuety("cancel", child.pk)
    drain()
    assert "Undo: The run has been undone." in queuety("status", child.pk)


@pytest.mark.parametrize(
    "subcommand", ["retry", "cancel", "pause", "resume", "wake", "approve", "reject", "send-event"]
)
def test_a_label_of_another_workflow_changes_nothing(queuety, subcommand):
    run = PAYMENT.dispatch()
    with pytest.raises(CommandError, match="is of the workflow 'payment', not 'own'"):
        queuety(subcommand, f"own #{run.pk}", *(["paid in full"] if subcommand == "send-event" else []))
    assert not run.events.exists() and queuety("pause", str(run), "--json")["status"] == "paused"


def test_status_warns_of_a_permission_that_does_not_exist(queuety, monkeypatch):
    right, wrong = (trees.review(permission=name).dispatch() for name in (trees.OWN_PERMISSION, "auth.chnage_group"))
    assert "No permission “auth.chnage_group” exists" in queuety("status", wrong.pk)
    assert "No permission" not in queuety("status", right.pk)
    monkeypatch.delitem(apps.app_configs, "auth")
    assert "No permission" not in queuety("status", wrong.pk)


def test_approving_a_parent_points_to_its_children(queuety):
    root = finished(trees.ingest(), {"documents": ["ask"]})
    with pytest.raises(CommandError, match="Its child runs have the approvals"):
        queuety("approve", root.pk)


def test_an_event_reaches_the_child_that_is_found_through_its_branch(queuety):
    run = finished(workflow("basket").for_each("orders", PAYMENT), {"orders": ["a", "b"]})
    child = run.steps.filter(name="payment").last().jobs.get(index=1).child
    queuety("send-event", str(child), "paid in full", "--payload", "5")
    assert state_of(child) == {"item": "b", "index": 1, "paid": 5}

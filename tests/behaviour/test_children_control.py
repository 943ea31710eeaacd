"""Failing, retrying, cancelling, pausing and resuming a tree of runs."""

import pytest
from django.db import transaction

from django_queuety import (
    InvalidTransition,
    approve_workflow,
    cancel_workflow,
    current_job,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    send_event,
    workflow,
)
from django_queuety.models import Workflow
from tests.behaviour.common import counts, finished, outputs, statuses
from tests.behaviour.journal import (
    BROKEN,
    JOURNAL,
    alert,
    chain,
    child_statuses,
    children,
    empty_journal,  # noqa: F401
    in_both_styles,
    mend,
    over,
    statuses_of,
    taken,
    undo,
    work,
    work_item,
)

pytestmark = pytest.mark.django_db

GATED = chain("gated", "before").wait_for_event("go").then(work, "after")
NESTED = workflow("middle").then(GATED)


def open_gates():
    for run in Workflow.objects.filter(name="gated").exclude(status__in=("completed", "cancelled")):
        send_event(run, "go")


def failed_with_a_held_child(flow=None):
    """The first of its two trees has failed. The second was waiting for an event."""
    BROKEN.add("before:bad")
    run = finished((flow or over(NESTED)).dispatch({"items": ["bad", "good"]}))
    assert run.status == "failed"
    return run


@in_both_styles
def test_one_retry_reaches_exactly_the_failed_and_missing_branches_at_any_depth(style):
    leaf = workflow("leaf").for_each("item", style.work_item, name="part", concurrency=1).then(style.work, "join")
    middle = workflow("middle").for_each("item", leaf, concurrency=1)
    BROKEN.add("part:d")
    run = finished(over(middle, concurrency=1).dispatch({"items": [[["a"]], [["b"], ["c", "d", "e"], ["f"]], [["g"]]]}))
    earlier = set(Workflow.objects.values_list("pk", flat=True))
    assert [entry for entry in JOURNAL if "part" in entry] == ["part:a", "part:b", "part:c", "part:d"]
    mend()
    assert counts(finished(retry_workflow(run))) == ("completed", 3, 0)
    assert taken() == ["part:d", "part:e", "join:['c', 'd', 'e']", "part:f", "join:['f']", "part:g", "join:['g']"]
    assert Workflow.objects.exclude(pk__in=earlier).count() == 3


def test_a_retry_of_then_and_parallel_resumes_the_same_children():
    flow = workflow("parent").parallel([chain("one", "a", "b"), chain("two", "c")], fail_fast=False)
    BROKEN.update({"b", "e"})
    run = finished(flow.then(chain("three", "d", "e")).dispatch())
    BROKEN.remove("b")
    taken()
    assert (finished(retry_workflow(run)).status, taken()) == ("failed", ["b", "d", "e"])
    mend()
    assert (finished(retry_workflow(run)).status, taken(), len(children(run))) == ("completed", ["e"], 3)


def test_a_retry_reads_the_config_of_a_childs_handler_again(handler):
    allowed = {"max_attempts": 1}

    @handler
    class Flaky:
        def config(self):
            return dict(allowed)

        def handle(self, state):
            if current_job.attempt < 2:
                raise ValueError

    run = finished(
        over(workflow("middle").then(workflow("leaf").then(Flaky)), concurrency=1).dispatch({"items": [0, 1]})
    )
    allowed["max_attempts"] = 2
    assert counts(finished(retry_workflow(run))) == ("completed", 2, 0)


def test_a_child_cannot_be_retried_and_the_error_names_the_run_that_can():
    run = failed_with_a_held_child()
    for child in Workflow.objects.exclude(pk=run.pk):
        with pytest.raises(InvalidTransition, match=rf"Retry run {run.pk}\b"):
            retry_workflow(child)


def test_unfinished_children_are_held_until_the_retry_and_do_not_delay_on_failure():
    run = failed_with_a_held_child(over(NESTED).on_failure(alert))
    assert "on_failure" in taken()
    assert statuses_of("middle") == statuses_of("gated") == ["failed", "paused"]
    open_gates()
    assert (finished(run).status, taken()) == ("failed", [])
    with pytest.raises(InvalidTransition, match="held by its parent"):
        resume_workflow(children(run)[1])
    mend()
    assert counts(finished(retry_workflow(run))) == ("completed", 2, 0)
    assert sorted(taken()) == ["after:bad", "after:good", "before:bad"]


def test_a_held_child_starts_no_job_until_its_parents_on_failure_has_ended(handler):
    @handler
    def retry_and_stumble(state, error):
        JOURNAL.append("cleanup")
        if current_job.attempt == 1:
            BROKEN.clear()
            open_gates()
            retry_workflow(current_job.workflow_id)
            raise ValueError

    BROKEN.add("before:bad")
    run = finished(over(GATED).on_failure(retry_and_stumble).dispatch({"items": ["bad", "good"]}))
    assert (run.status, JOURNAL[2:4]) == ("completed", ["cleanup", "cleanup"])


def test_each_failed_run_of_a_tree_calls_its_own_on_failure():
    BROKEN.add("a:x")
    finished(over(chain("child", "a").on_failure(alert)).on_failure(alert).dispatch({"items": ["x"]}))
    assert sorted(taken()) == ["a:x", "on_failure", "on_failure:x"]


def test_a_cancelled_child_is_replaced_by_a_new_one():
    run = finished(over(GATED).dispatch({"items": ["x"]}))
    old = cancel_workflow(run.children.get())
    finished(retry_workflow(finished(run)))
    open_gates()
    assert (finished(run).status, taken()) == ("completed", ["before:x", "before:x", "after:x"])
    assert child_statuses(run) == ["cancelled", "completed"]
    assert run.steps.get().jobs.get().child not in (None, old)


def test_a_failed_child_that_is_then_cancelled_is_replaced_too():
    BROKEN.add("b:x")
    run = finished(over(chain("child", "a", "b")).dispatch({"items": ["x"]}))
    cancel_workflow(run.children.get())
    mend()
    assert (finished(retry_workflow(run)).status, taken()) == ("completed", ["a:x", "b:x"])


def test_a_held_child_that_is_cancelled_is_replaced_by_the_next_retry():
    run = failed_with_a_held_child()
    cancel_workflow(children(run)[1])
    finished(run)
    mend()
    finished(retry_workflow(run))
    open_gates()
    assert counts(finished(run)) == ("completed", 2, 0)


def test_a_retry_replaces_the_children_that_a_deadline_cancelled(handler):
    @handler
    def nap_if_broken(state):
        return {"_next_step": "nap" if BROKEN else "end"}

    BROKEN.add("slow")
    child = workflow("child").then(nap_if_broken).sleep(7200, name="nap").then(work, "end")
    run = finished(over(child, deadline=3600, concurrency=1).dispatch({"items": [0, 1]}))
    assert counts(run) == ("failed", 0, 2)
    mend()
    assert counts(finished(retry_workflow(run))) == ("completed", 2, 0)
    assert child_statuses(run) == ["cancelled", "completed", "completed"]


@pytest.mark.parametrize("options", [{"mode": "first_success"}, {"mode": "quorum", "quorum": 2}])
def test_a_lost_race_of_children_can_be_retried(options):
    BROKEN.update({"b:x", "b:y"})
    run = finished(over(chain("child", "a", "b"), **options).dispatch({"items": ["x", "y"]}))
    mend()
    assert (finished(retry_workflow(run)).status, len(children(run))) == ("completed", 2)
    assert not [entry for entry in taken() if entry.startswith("a")]


def test_a_tolerated_failure_leaves_no_grandchild_held_for_ever():
    BROKEN.add("before:bad")
    middle = workflow("middle").then(workflow("inner").for_each("item", GATED))
    run = finished(over(middle, max_failures=1).dispatch({"items": [["bad", "good"]]}))
    assert (run.status, statuses_of("gated")) == ("completed", ["failed", "cancelled"])


def test_a_child_that_no_retry_can_help_fails_its_branch_again():
    run = finished(over(workflow("child").for_each("absent", work_item)).dispatch({"items": [0]}))
    assert counts(finished(retry_workflow(run))) == ("failed", 0, 1)
    assert "state['absent'] is missing" in run.error


def test_a_cancel_goes_all_the_way_down():
    run = finished(over(NESTED, concurrency=2).dispatch({"items": [0, 1, 2]}))
    finished(cancel_workflow(run))
    assert statuses_of("middle") == statuses_of("gated") == ["cancelled"] * 2
    assert set(statuses(run)) == {"cancelled"} and run.undo_status is None


@pytest.mark.parametrize("operation", [failed_with_a_held_child, lambda: pause_workflow(waiting_tree())])
def test_a_cancel_reaches_failed_and_held_children(operation):
    finished(cancel_workflow(finished(operation())))
    assert {run.status for run in Workflow.objects.all()} == {"cancelled"}


def test_a_run_cancelled_before_it_started_has_no_children():
    assert children(finished(cancel_workflow(over(GATED).dispatch({"items": [0]})))) == []


def waiting_tree():
    run = finished(over(NESTED).dispatch({"items": ["x", "y"]}))
    taken()
    return run


def test_pause_and_resume_go_all_the_way_down():
    run = finished(pause_workflow(waiting_tree()))
    assert {each.status for each in Workflow.objects.all()} == {"paused"}
    open_gates()
    assert (finished(run).status, taken()) == ("paused", [])
    assert outputs(finished(resume_workflow(run)).state["out"])[1]["after"] == "after:y"


def test_a_paused_parent_starts_no_child():
    run = finished(pause_workflow(over(chain("child", "a")).dispatch({"items": [0]})))
    assert children(run) == []
    assert finished(resume_workflow(run)).status == "completed"


def test_a_child_that_was_paused_by_itself_stays_paused():
    run = waiting_tree()
    own = pause_workflow(children(run)[0])
    finished(pause_workflow(run))
    open_gates()
    finished(resume_workflow(run))
    assert statuses_of("middle") == statuses_of("gated") == ["paused", "completed"]
    resume_workflow(own)
    assert finished(run).status == "completed"


def test_a_child_that_was_paused_by_itself_stays_paused_through_a_failure_and_a_retry():
    run = waiting_tree()
    own = pause_workflow(children(run)[0])
    cancel_workflow(children(run)[1])
    finished(retry_workflow(finished(run)))
    open_gates()
    assert child_statuses(finished(run)) == ["paused", "cancelled", "completed"]
    resume_workflow(own)
    assert finished(run).status == "completed"


def test_resuming_a_child_under_a_paused_parent_takes_effect_with_the_parent():
    run = waiting_tree()
    own = pause_workflow(children(run)[0])
    finished(pause_workflow(run))
    open_gates()
    assert (finished(resume_workflow(own)).status, taken()) == ("paused", [])
    assert finished(resume_workflow(run)).status == "completed"


@pytest.mark.parametrize(
    ("operations", "status"),
    [
        ([pause_workflow, resume_workflow], "running"),
        ([pause_workflow, resume_workflow, pause_workflow], "paused"),
        ([pause_workflow, cancel_workflow], "cancelled"),
    ],
)
def test_operations_in_quick_succession_arrive_in_order(operations, status):
    run = waiting_tree()
    for operate in operations:
        operate(run)
    finished(run)
    assert {each.status for each in Workflow.objects.all()} == {status}


@pytest.mark.parametrize(("operation", "status"), [(pause_workflow, "paused"), (cancel_workflow, "cancelled")])
def test_an_operation_straight_after_a_retry_reaches_the_retried_children(operation, status):
    run = failed_with_a_held_child()
    mend()
    finished(operation(retry_workflow(run)))
    assert taken() == []
    if status == "paused":
        open_gates()
        assert finished(resume_workflow(run)).status == "completed"
    else:
        assert {each.status for each in Workflow.objects.all()} == {"cancelled"}


def test_a_rolled_back_cancel_reaches_no_child():
    run = waiting_tree()
    with transaction.atomic():
        cancel_workflow(run)
        transaction.set_rollback(True)
    open_gates()
    assert finished(run).status == "completed"


def test_a_handler_can_cancel_the_top_of_its_own_tree(handler):
    @handler
    def give_up(state):
        cancel_workflow(Workflow.objects.get(pk=current_job.workflow_id).parent)

    child = workflow("child").then(give_up, undo=undo).sleep(60).then(work, "never")
    run = finished(over(child).dispatch({"items": ["x"]}))
    assert (run.status, child_statuses(run), taken()) == ("cancelled", ["cancelled"], ["undo give_up:x"])


def test_a_decision_made_while_a_child_is_held_counts_after_the_resume():
    run = finished(over(workflow("child").wait_for_approval("review").then(work, "after")).dispatch({"items": ["x"]}))
    finished(pause_workflow(run))
    approve_workflow(run.children.get())
    assert (finished(run).status, taken()) == ("paused", [])
    assert (finished(resume_workflow(run)).status, taken()) == ("completed", ["after:x"])

"""A workflow as a branch: what a child is given, what it gives back, and how its parent judges it."""

import datetime

import pytest

from django_queuety import (
    PermanentError,
    approve_workflow,
    cancel_workflow,
    current_job,
    retry_workflow,
    send_event,
    workflow,
)
from django_queuety.models import Step, Workflow
from tests.behaviour.common import UNUSUAL_VALUES, counts, echo, finished, nothing, outputs, statuses
from tests.behaviour.journal import (
    BROKEN,
    JOURNAL,
    chain,
    child_statuses,
    children,
    empty_journal,  # noqa: F401
    in_both_styles,
    mend,
    over,
    statuses_of,
    taken,
    work,
)

pytestmark = pytest.mark.django_db

IDLE = workflow("idle").then(nothing)
WAITING = workflow("waiting").wait_for_event("go")


def copy_item(state):
    return {"copy": state["item"]}


def test_a_document_pipeline_with_an_approval_and_an_event(handler):
    @handler
    def list_documents(state):
        return {"documents": ["a b", "c"]}

    @handler
    def split(state):
        assert state == {"item": ["a b", "c"][state["index"]], "index": state["index"], "tenant": 7}
        return {"chunks": state["item"].split()}

    @handler
    async def embed(state, item, index):
        return item.upper()

    @handler
    def remove_vector(state, item, index, output):
        JOURNAL.append(f"remove {output}")

    @handler
    def summarise(state):
        return {"summary": "".join(outputs(state["embed_results"]))}

    per_document = (
        workflow("per_document")
        .then(split)
        .for_each("chunks", embed, undo=remove_vector, rate_limit="50/s")
        .then(summarise)
    )
    ingest = (
        workflow("ingest")
        .then(list_documents)
        .for_each("documents", per_document, input_keys=["tenant"], output_keys=["summary"], max_failures="1%")
        .wait_for_approval("review", prompt="Publish these summaries?", timeout=datetime.timedelta(days=3))
        .then(work, "publish")
        .wait_for_event("indexed", timeout=600)
    )
    run = finished(ingest.dispatch({"tenant": 7}))
    assert outputs(run.state["per_document_results"]) == [{"summary": "AB"}, {"summary": "C"}]
    assert (run.status, taken()) == ("running", [])
    assert (finished(approve_workflow(run)).status, taken()) == ("running", ["publish"])
    send_event(run, "indexed", {"count": 120}, idempotency_key="delivery")
    assert (finished(run).status, run.state["indexed"], taken()) == ("completed", {"count": 120}, [])

    abandoned = finished(cancel_workflow(finished(ingest.dispatch({"tenant": 7}))))
    assert (abandoned.undo_status, sorted(taken())) == ("done", ["remove A", "remove B", "remove C"])


# What goes in and what comes back.


@pytest.mark.parametrize(("input_keys", "given"), [(None, {}), ([], {}), (("b",), {"b": 2})])
def test_the_child_of_an_item_gets_it_with_its_index_and_the_input_keys(input_keys, given):
    run = finished(over(IDLE, input_keys=input_keys).dispatch({"items": ["x", "y"], "b": 2, "item": "the parent's"}))
    assert [child.state for child in children(run)] == [
        {"item": "x", "index": 0, **given},
        {"item": "y", "index": 1, **given},
    ]
    assert outputs(run.state["out"]) == [{}, {}]


@pytest.mark.parametrize(("input_keys", "given"), [(None, {"a": 1, "b": 2, 3: 4}), ([], {}), (["b"], {"b": 2})])
def test_other_children_get_the_whole_state_or_the_input_keys(input_keys, given):
    flow = workflow("parent").then(IDLE, input_keys=input_keys).parallel([IDLE, IDLE], input_keys=input_keys)
    run = finished(flow.dispatch({"a": 1, "b": 2, 3: 4}))
    assert [child.state for child in children(run)] == [given] * 3
    assert (run.status, run.state) == ("completed", {"a": 1, "b": 2, 3: 4})


def test_a_missing_input_key_fails_the_run_before_any_child_starts():
    run = finished(over(IDLE, input_keys=["tenant"]).dispatch({"items": [1]}))
    assert (run.status, children(run)) == ("failed", [])
    assert "'tenant'" in run.error and "input_keys" in run.error


@in_both_styles
def test_a_child_gives_back_what_it_added_or_changed_but_no_aggregate(handler, style):
    @handler
    def change(state):
        return {"same": state["same"], "changed": 2, "index": state["index"], "parts": [1], 5: None}

    child = workflow("child").then(change).for_each("parts", style.work_item, "found").then(style.work, "last")
    run = finished(over(child, input_keys=["same", "changed"]).dispatch({"items": ["x"], "same": [1], "changed": 1}))
    assert outputs(run.state["out"]) == [{"changed": 2, "parts": [1], 5: None, "last": "last:x"}]
    assert run.steps.get().jobs.get().output == outputs(run.state["out"])[0]
    assert run.state["changed"] == 1


@pytest.mark.parametrize(("width", "options"), [(2, {}), (150, {}), (2, {"stream_results": True})])
def test_output_keys_can_name_an_aggregate(width, options):
    inner = workflow("inner").for_each("item", echo, "found", **options)
    middle = workflow("middle").then(inner, output_keys=["found"])
    parts = list(range(width))
    run = finished(over(middle, output_keys=["found"]).dispatch({"items": [parts]}))
    [given] = outputs(run.state["out"])
    assert (list(given), outputs(given["found"]), given["found"]["settled"]) == (["found"], parts, True)


@pytest.mark.parametrize("width", [2, 150])
def test_an_aggregate_that_came_from_a_grandchild_is_not_given_back_unasked(width):
    inner = workflow("inner").for_each("item", echo, "found")
    middle = workflow("middle").then(inner, output_keys=["found"])
    run = finished(over(middle).dispatch({"items": [list(range(width))]}))
    assert outputs(run.state["out"]) == [{}]


@pytest.mark.parametrize("width", [2, 150])
def test_a_child_reads_its_parents_aggregate(handler, width):
    @handler
    def add_up(state):
        return {"sum": sum(outputs(state["found"]))}

    flow = workflow("parent").for_each("items", echo, "found").then(workflow("child").then(add_up))
    assert finished(flow.dispatch({"items": [1] * width})).state["sum"] == width


@pytest.mark.parametrize(("output_keys", "given"), [(["item", "a"], {"item": "x", "a": "a:x"}), ([], {})])
def test_output_keys_are_given_back_exactly(output_keys, given):
    run = finished(over(chain("child", "a", "b"), output_keys=output_keys).dispatch({"items": ["x"]}))
    assert outputs(run.state["out"]) == [given]


def test_a_missing_output_key_fails_the_branch():
    run = finished(over(chain("child", "a"), output_keys=["a", "summary"]).dispatch({"items": ["x"]}))
    [failure] = run.state["out"]["failures"]
    assert (run.status, child_statuses(run), failure["error_type"]) == ("failed", ["completed"], "MissingOutput")
    assert "'summary'" in failure["error_message"] and "'summary'" in run.error
    assert (finished(retry_workflow(run)).status, taken()) == ("failed", ["a:x"])


def test_parallel_children_merge_in_list_order_and_overwrite_only_what_they_changed(handler):
    @handler
    def slow(state):
        return {"both": "slow", "first": 1}

    @handler
    def quick(state):
        return {"both": "quick"}

    flow = workflow("parent").parallel([workflow("a").sleep(60).then(slow), workflow("b").then(quick)])
    assert finished(flow.dispatch({"first": 0, "both": None})).state == {"first": 1, "both": "quick"}


def test_unusual_values_pass_down_and_up_unchanged():
    child = workflow("child").then(workflow("grandchild").then(copy_item))
    run = finished(over(child, input_keys=['é "$']).dispatch({"items": UNUSUAL_VALUES, 'é "$': UNUSUAL_VALUES}))
    assert outputs(run.state["out"]) == [{"copy": value} for value in UNUSUAL_VALUES]
    assert [child.state['é "$'] for child in children(run)] == [UNUSUAL_VALUES] * len(UNUSUAL_VALUES)


@pytest.mark.parametrize("given", [{"$": "datetime", "v": 1}, {"$": 1}, {1: 2, "a": 3}, {None: None}])
def test_an_output_with_unusual_keys_comes_back(handler, given):
    @handler
    def give(state):
        return given

    child = workflow("child").then(give)
    run = finished(over(child).then(child).dispatch({"items": [0]}))
    assert outputs(run.state["out"]) == [given]
    assert given.items() <= run.state.items()


def test_outputs_too_large_for_the_parents_state_fail_the_parent(handler, settings):
    @handler
    def swell(state):
        return {current_job.step: "x" * 3000}

    settings.QUEUETY = {"MAX_VALUE_BYTES": 5000}
    flow = workflow("parent").parallel([chain("a", "a", handler=swell), chain("b", "b", handler=swell)])
    run = finished(flow.dispatch())
    assert (run.status, "MAX_VALUE_BYTES" in run.error) == ("failed", True)


def test_items_nested_to_the_limit_do_not_break_the_aggregate(handler, settings):
    @handler
    def nest(state):
        value = []
        for _ in range(97):
            value = [value]
        return {"deep": value}

    run = finished(over(workflow("child").then(nest)).then(work, "after").dispatch({"items": [0]}))
    assert (run.status, taken()) == ("completed", ["after"])


# The shape of a tree.


def test_runs_and_jobs_link_to_each_other():
    run = finished(over(IDLE).then(nothing).dispatch({"items": [1, 2]}))
    fan, last = run.steps.all()
    assert [job.child for job in fan.jobs.all()] == children(run)
    assert [(child.parent, child.name) for child in children(run)] == [(run, "idle")] * 2
    assert (run.parent, last.jobs.get().child, children(children(run)[0])) == (None, None, [])


def test_a_step_takes_the_name_of_its_workflow():
    child = workflow("PerDocument").then(nothing)
    run = finished(workflow("parent").then(child).for_each("items", child).dispatch({"items": []}))
    assert [step.name for step in run.steps.all()] == ["per_document", "per_document_2"]
    assert (run.status, run.state["per_document_2_results"]["total"]) == ("completed", 0)


def test_ten_levels_of_children_finish_and_are_retried_from_the_top():
    flow = chain("leaf", "a", "b")
    for level in range(10):
        flow = workflow(f"level {level}").then(flow)
    BROKEN.add("b")
    run = finished(flow.dispatch())
    assert run.error.endswith("PermanentError: b is broken")
    mend()
    assert (finished(retry_workflow(run)).state, taken()) == ({"a": "a", "b": "b"}, ["b"])
    assert [each.status for each in Workflow.objects.all()] == ["completed"] * 11


def test_each_visit_of_a_loop_has_new_children_and_a_childs_jumps_stay_inside_it(handler):
    @handler
    def count(state):
        return {"n": state["n"] + 1, "_next_step": "count" if state["n"] % 2 == 0 else None}

    @handler
    def again(state):
        return {"_next_step": "count" if state["n"] < 24 else None}

    run = finished(workflow("parent").then(workflow("child").then(count), "count").then(again).dispatch({"n": 0}))
    assert (run.state, [child.state["n"] for child in children(run)]) == ({"n": 24}, list(range(2, 25, 2)))


def test_jobs_of_different_children_have_their_own_run_and_key(handler):
    @handler
    def identify(state):
        return {"run": current_job.workflow_id, "key": current_job.idempotency_key, "at": current_job.index}

    run = finished(over(workflow("child").then(identify)).dispatch({"items": [0, 0]}, idempotency_key=1, unique_key=1))
    first, second = outputs(run.state["out"])
    assert [first["run"], second["run"]] == [child.pk for child in children(run)]
    assert first["key"] != second["key"] and first["at"] == second["at"] == 0


def test_a_parents_options_never_reach_its_childrens_steps(handler):
    @handler
    def stumble(state):
        JOURNAL.append(current_job.attempt)
        raise ValueError

    options = {"max_attempts": 1, "queue": "parents", "priority": 5, "atomic": True, "max_failures": 1}
    run = finished(
        workflow("parent", **options).for_each("items", workflow("c").then(stumble)).dispatch({"items": [0]})
    )
    step = Step.objects.get(name="stumble")
    assert (run.status, JOURNAL, step.queue, step.priority, step.atomic) == (
        "completed",
        [1, 2, 3],
        "default",
        0,
        False,
    )


def test_signals_fire_for_children_too(signal_log):
    BROKEN.add("a:bad")
    child = chain("child", "a").wait_for_event("go")
    run = finished(over(child, mode="first_success").dispatch({"items": ["bad", "wins", "loses"]}))
    bad, winner, loser = children(run)
    send_event(winner, "go")
    finished(run)
    assert sorted(signal_log.values_list("workflow_id", "signal")) == [
        (run.pk, "for_each_settled"),
        (run.pk, "workflow_completed"),
        (bad.pk, "workflow_failed"),
        (winner.pk, "workflow_completed"),
        (loser.pk, "workflow_cancelled"),
    ]


# A child is a branch like any other.


@in_both_styles
@pytest.mark.parametrize(
    ("options", "broken", "expected"),
    [
        ({}, "", ("completed", 4, 0)),
        ({"concurrency": 1}, "b", ("failed", 1, 1)),
        ({"fail_fast": False}, "ab", ("failed", 2, 2)),
        ({"max_failures": 2}, "ab", ("completed", 2, 2)),
        ({"max_failures": "25%"}, "c", ("completed", 3, 1)),
        ({"max_failures": "25%", "concurrency": 1}, "ac", ("failed", 1, 2)),
        ({"mode": "first_success", "concurrency": 1}, "ab", ("completed", 1, 2)),
        ({"mode": "first_success"}, "abcd", ("failed", 0, 4)),
        ({"mode": "quorum", "quorum": 2, "concurrency": 1}, "a", ("completed", 2, 1)),
        ({"mode": "quorum", "quorum": 3, "concurrency": 1}, "ab", ("failed", 0, 2)),
        ({"mode": "quorum", "quorum": 5}, "", ("failed", 0, 0)),
    ],
)
def test_modes_and_tolerances(style, options, broken, expected):
    BROKEN.update(f"step:{item}" for item in broken)
    run = finished(over(chain("child", "step", handler=style.work), **options).dispatch({"items": list("abcd")}))
    assert counts(run) == expected
    assert len(children(run)) == len(JOURNAL) == sum(expected[1:])


@pytest.mark.parametrize(("options", "winners"), [({"mode": "first_success"}, 1), ({"mode": "quorum", "quorum": 2}, 2)])
def test_children_that_finish_together_make_no_more_winners_than_needed(options, winners):
    run = finished(over(workflow("child").sleep(0), **options).dispatch({"items": [0] * 5}))
    assert counts(run) == ("completed", winners, 0)
    assert sorted(statuses(run)) == ["succeeded"] * winners + ["superseded"] * (5 - winners)


def test_an_early_win_cancels_the_losers_all_the_way_down():
    run = finished(over(workflow("child").then(WAITING), mode="first_success").dispatch({"items": [0, 1, 2]}))
    send_event(children(run)[1].children.get(), "go", "won")
    assert finished(run).state["out"]["winner"]["output"] == {"go": "won"}
    assert statuses(run) == ["superseded", "succeeded", "superseded"]
    assert statuses_of("child") == statuses_of("waiting") == ["cancelled", "completed", "cancelled"]


def test_a_deadline_cancels_the_unfinished_children_all_the_way_down():
    child = workflow("child").then(workflow("sleeper").sleep(until_key="item"))
    now = datetime.datetime.now(datetime.UTC)
    items = [now, now + datetime.timedelta(days=1)]
    run = finished(over(child, deadline=3600, max_failures=1).dispatch({"items": items}))
    assert counts(run) == ("completed", 1, 1)
    assert run.state["out"]["failures"][0]["error_type"] == "DeadlineExceeded"
    assert statuses_of("child") == statuses_of("sleeper") == ["completed", "cancelled"]


@pytest.mark.parametrize(("options", "width", "at_once"), [({"concurrency": 2}, 5, 2), ({}, 1003, 1000)])
def test_concurrency_counts_unfinished_children(options, width, at_once):
    run = finished(over(WAITING, **options).dispatch({"items": [0] * width}))
    assert run.children.count() == at_once
    send_event(run.children.first(), "go")
    assert (finished(run).children.count(), run.children.filter(status="running").count()) == (at_once + 1, at_once)


def test_batches_streams_and_a_reducer(handler):
    @handler
    def add(state):
        return {"sum": sum(state["item"]), "batch": state["index"]}

    @handler
    def gather(state, for_each):
        assert not isinstance(for_each["results"], list)
        return {"sums": outputs(for_each), "_next_step": "last"}

    flow = over(workflow("child").then(add), batch_size=2, stream_results=True, reducer_class=gather, queue="joins")
    run = finished(flow.then(work, "skipped").then(work, "last").dispatch({"items": [1, 2, 3, 4, 5]}))
    assert run.state["sums"] == [{"sum": 3, "batch": 0}, {"sum": 7, "batch": 1}, {"sum": 5, "batch": 2}]
    assert taken() == ["last"]


def test_a_wide_step_of_children_keeps_each_output_with_its_item():
    run = finished(over(workflow("child").then(copy_item), concurrency=130).dispatch({"items": list(range(600))}))
    assert outputs(run.state["out"]) == [{"copy": n} for n in range(600)]


def test_a_failed_child_is_a_failed_branch_with_the_type_message_and_place_of_its_cause(handler):
    @handler
    def divide(state, item, index):
        return 1 / item

    child = workflow("child").then(workflow("grandchild").for_each("item", divide, "found", max_attempts=2))
    run = finished(over(child).dispatch({"items": [[1, 0]]}))
    job, cause = run.steps.get().jobs.get(), Step.objects.get(name="divide").jobs.get(index=1).attempts.last()
    assert (job.status, job.error_type, job.error_message) == ("failed", "ZeroDivisionError", "division by zero")
    assert job.attempts.get().place == cause.place and "divide" in cause.place
    assert "ZeroDivisionError: division by zero" in run.error


def test_a_child_that_no_job_failed_gives_its_own_error():
    run = finished(over(workflow("child").for_each("absent", echo)).dispatch({"items": [0]}))
    assert "state['absent'] is missing" in run.state["out"]["failures"][0]["error_message"]


def test_a_cancelled_child_is_a_failed_branch():
    run = finished(over(WAITING).dispatch({"items": [0]}))
    cancel_workflow(run.children.get())
    assert counts(finished(run)) == ("failed", 0, 1)
    assert run.state["out"]["failures"][0]["error_type"] == "WorkflowCancelled"


def test_an_unusual_error_message_reaches_the_parent(handler):
    @handler
    def complain(state):
        raise PermanentError("nul \0 lone \ud800 😀 " + "x" * 100_000)

    run = finished(over(workflow("child").then(complain)).dispatch({"items": [0]}))
    cause = Step.objects.get(name="complain").jobs.get()
    assert run.steps.get().jobs.get().error_message == cause.error_message

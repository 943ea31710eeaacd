"""The aggregate, the reducer that reads it, and streamed results."""

import asyncio
import json

import pytest

from django_queuety import PermanentError, QueuetyError, current_job, retry_workflow
from django_queuety.models import Job, Workflow
from django_queuety.models import results as reading
from tests.behaviour.common import counts, echo, errors, fan_out, finished, outputs, run_items

pytestmark = pytest.mark.django_db

# A narrow aggregate is copied into the state, and a wide one is built from its jobs.
widths = pytest.mark.parametrize("width", [3, 150])


@widths
def test_the_nine_keys(width):
    run = run_items(["p", "es", *"s" * (width - 2)], max_failures=1)
    ids = [job.pk for job in run.steps.get().jobs.all()]
    results = [{"index": n, "item": "es" if n == 1 else "s", "output": n, "job_id": ids[n]} for n in range(1, width)]
    failure = {
        "index": 0,
        "item": "p",
        "error_type": "PermanentError",
        "error_message": "permanent 0",
        "job_id": ids[0],
    }
    expected = {
        "mode": "all",
        "quorum": None,
        "total": width,
        "succeeded": width - 1,
        "failed": 1,
        "settled": True,
        "winner": results[1],
        "results": results,
        "failures": [failure],
    }
    assert json.dumps(run.state["out"]) == json.dumps(expected)


def test_results_are_by_index_whatever_order_they_end_in(handler):
    items = [None, 0, [], 0, None, "", [], False, {}, 0.0, 0, None]
    ended = []

    @handler
    async def branch(state, item, index):
        while len(ended) < len(items) - 1 - index:
            await asyncio.sleep(0.001)
        ended.append(index)
        return item

    aggregate = run_items(items, branch).state["out"]
    assert ended == list(range(12))[::-1]
    assert repr(outputs(aggregate)) == repr([entry["item"] for entry in aggregate["results"]]) == repr(items)
    assert aggregate["winner"]["index"] == 11


def test_a_running_step_shows_its_aggregate_so_far(handler):
    @handler
    def branch(state, item, index):
        aggregate = Workflow.objects.get(pk=current_job.workflow_id).state["out"]
        return [aggregate["settled"], aggregate["total"], len(aggregate["results"]), "out" in state]

    assert outputs(run_items([0, 0], branch).state["out"]) == [[False, 2, 0, False], [False, 2, 1, False]]


@widths
def test_the_reducer_sees_the_aggregate_and_its_output_goes_beside_it(handler, width):
    @handler
    class Total:
        async def reduce(self, state, for_each):
            assert state["out"] == for_each and type(for_each) is dict and for_each["settled"]
            total = sum(outputs(for_each))
            for_each["results"].clear()
            return {"total": total}

    run = run_items(range(width), echo, reducer_class=Total)
    assert (run.state["total"], len(run.state["out"]["results"])) == (sum(range(width)), width)
    assert run.steps.get().jobs.count() == width


def test_the_reducer_has_its_own_attempts_and_is_retried_alone(handler, calls):
    attempts = []

    @handler
    class Fragile:
        def config(self):
            return {"max_attempts": 2}

        def reduce(self, state, for_each):
            attempts.append(current_job.attempt)
            return {"share": 1 / (len(attempts) > 2)}

    run = run_items(["s", "s"], reducer_class=Fragile, max_attempts=7)
    assert run.error == "The reducer of step 'fan' failed: ZeroDivisionError: division by zero"
    assert run.state["out"]["settled"]
    assert finished(retry_workflow(run)).state["share"] == 1
    assert (attempts, len(calls)) == ([1, 2, 1], 2)


def test_the_reducer_of_a_failed_step_does_not_run(handler):
    @handler
    def reducer(state, for_each):
        return {"reduced": True}

    assert list(run_items(["p"], reducer_class=reducer).state) == ["items", "out"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_aggregate_handed_back_is_not_stored_again(handler, stream):
    @handler
    def long(state, item, index):
        return "x" * 1000

    @handler
    async def reducer(state, for_each):
        return {**state, "reduced": True}

    @handler
    def after(state):
        return {**state, "after": True}

    flow = fan_out(long, reducer_class=reducer, stream_results=stream).then(after)
    run = finished(flow.dispatch({"items": range(150)}))
    assert run.state["reduced"] and run.state["after"] and len(run.state["out"]["results"]) == 150
    stored = [run.stored_state, *Job.objects.exclude(step__kind="for_each").values_list("stored_output", flat=True)]
    assert sum(map(len, stored)) < 2000


@widths
def test_a_changed_aggregate_is_stored(handler, width):
    @handler
    def reducer(state, for_each):
        del for_each["results"][1:]
        return state

    assert outputs(run_items(range(width), echo, reducer_class=reducer).state["out"]) == [0]


@widths
def test_a_later_fan_out_takes_its_items_from_results(handler, width):
    @handler
    def select(state, for_each):
        return {"next": for_each["results"]}

    @handler
    def second(state, item, index):
        return item["output"] + state["out"]["total"]

    flow = fan_out(echo, reducer_class=select, stream_results=True).for_each("next", second, "again")
    run = finished(flow.dispatch({"items": range(width)}))
    assert outputs(run.state["again"]) == list(range(width, 2 * width))


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(reading, "_PAGE_ROWS", 2)
    return run_items(list("spppsssp"), stream_results=True, max_failures=4)


def test_streams_are_lazy_and_can_be_read_again(streamed, django_assert_num_queries):
    results, failures = streamed.state["out"]["results"], streamed.state["out"]["failures"]
    with django_assert_num_queries(0):
        assert (len(results), len(failures), bool(results), isinstance(results, list)) == (4, 4, True, False)
    with django_assert_num_queries(1):
        assert next(iter(results)) == streamed.state["out"]["winner"]
    assert [entry["output"] for entry in results] == [entry["index"] for entry in results] == [0, 4, 5, 6]
    assert [entry["error_message"] for entry in failures] == [f"permanent {n}" for n in (1, 2, 3, 7)]


def test_streams_index_and_compare_as_lists_do(streamed):
    results = streamed.state["out"]["results"]
    whole = list(results)
    assert results == whole and results != whole[1:] and list(reversed(results)) == whole[::-1]
    for where in (0, -1, slice(1, 3), slice(None, None, -2), slice(9, None)):
        assert results[where] == whole[where]
    with pytest.raises(IndexError):
        results[4]


def test_a_stream_says_when_its_run_is_gone(streamed):
    results = streamed.state["out"]["results"]
    streamed.delete()
    with pytest.raises(QueuetyError, match="deleted"):
        list(results)


def test_an_async_reducer_reads_streams_with_async_for(handler):
    @handler
    async def reducer(state, for_each):
        return {key: [entry["index"] async for entry in for_each[key]] for key in ("results", "failures")}

    run = run_items(list("sps"), reducer_class=reducer, stream_results=True, max_failures=1)
    assert (run.state["results"], run.state["failures"]) == ([0, 2], [1])


def test_a_failed_step_streams_too():
    run = run_items(["s", "ps"], stream_results=True)
    assert [entry["index"] for entry in run.state["out"]["failures"]] == [1]
    assert counts(finished(retry_workflow(run))) == ("completed", 2, 0)
    assert list(run.state["out"]["failures"]) == []


def test_error_type_is_the_class_name_of_the_exception(handler):
    class NoSuchPage(PermanentError): ...

    @handler
    def branch(state, item, index):
        raise NoSuchPage

    run = run_items([0], branch)
    assert [run.state["out"]["failures"][0]["error_type"]] == errors(run) == ["NoSuchPage"]

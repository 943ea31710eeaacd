"""The QUEUETY limits. Passing one is a refusal that names it."""

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Sum
from django.db.models.functions import Length

from django_queuety import SerializationError, conf, workflow
from django_queuety.models import Job
from tests.behaviour.common import counts, echo, errors, fan_out, finished, nothing, outputs, run_items
from tests.support.databases import sql

pytestmark = pytest.mark.django_db

simple = workflow("w").then(nothing)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_the_defaults():
    assert conf.get() == conf.Settings(30, None, 600, 1_000_000, 128 * 2**20, 100, 10_000)


@pytest.mark.parametrize("given", [{"MAX_ITEM": 1}, {"MAX_ITEMS": 0}, {"MAX_DEPTH": "5"}, {"WORKER_TIMEOUT": 0}])
def test_a_bad_setting_is_named(settings, given):
    settings.QUEUETY = given
    with pytest.raises(ImproperlyConfigured, match=next(iter(given))):
        simple.dispatch()


def test_max_items_counts_branches(settings):
    settings.QUEUETY = {"MAX_ITEMS": 3}
    assert counts(run_items(range(3), echo)) == counts(run_items(range(6), echo, batch_size=2)) == ("completed", 3, 0)
    run = run_items(range(4), echo)
    assert "state['items'] has 4 items" in run.error and "MAX_ITEMS (3)" in run.error
    assert not run.steps.get().jobs.exists()


def test_max_depth():
    assert finished(simple.dispatch({"a": nested(99)})).state == {"a": nested(99)}
    loop = []
    loop += [loop, loop]
    for value in (nested(100), loop):
        with pytest.raises(SerializationError, match="MAX_DEPTH"):
            simple.dispatch({"a": value})


def test_the_deepest_output_passes_through_a_reducer_that_hands_the_state_back(handler):
    @handler
    def branch(state, item, index):
        return nested(item)

    @handler
    def reducer(state, for_each):
        return state

    assert "MAX_DEPTH" in run_items([101], branch).error
    run = run_items([100], branch, reducer_class=reducer)
    assert (run.error, outputs(run.state["out"])) == ("", [nested(100)])


def test_a_range_that_cannot_fit_is_refused_before_it_is_walked():
    with pytest.raises(SerializationError, match=r"state\['a'\]: .*MAX_VALUE_BYTES"):
        simple.dispatch({"a": range(50_000_000)})


def test_max_value_bytes_at_dispatch(settings):
    settings.QUEUETY = {"MAX_VALUE_BYTES": 1000}
    exploding = [0]
    for _ in range(60):
        exploding = [exploding, exploding]
    for state in ({"a": "x" * 1000}, {"a": "x" * 600, "b": "x" * 600}, {"a": range(10**30)}, {"a": exploding}):
        with pytest.raises(SerializationError, match="MAX_VALUE_BYTES"):
            simple.dispatch(state)
    assert simple.dispatch({"a": "x" * 900}).pk


def test_max_value_bytes_for_outputs_and_merged_states(settings, handler):
    settings.QUEUETY = {"MAX_VALUE_BYTES": 1000}

    @handler
    def branch(state, item, index):
        return "x" * item

    @handler
    def one(state):
        return {"one": "x" * 600}

    @handler
    def other(state):
        return {"other": "x" * 600}

    for flow in (fan_out(branch), workflow("w").then(one).then(other), workflow("w").parallel([one, other])):
        run = finished(flow.dispatch({"items": [1001]}))
        assert run.status == "failed" and "MAX_VALUE_BYTES" in run.error and len(errors(run)) <= 1
    # The limit is for one output, however many of them there are.
    assert counts(run_items([900] * 3, branch)) == ("completed", 3, 0)


def test_max_transitions(settings, handler):
    settings.QUEUETY = {"MAX_TRANSITIONS": 5}

    @handler
    def loop(state):
        return {"left": state["left"] - 1, "_next_step": "loop" if state["left"] > 1 else None}

    assert finished(workflow("w").then(loop).dispatch({"left": 5})).status == "completed"
    run = finished(workflow("w").then(loop).dispatch({"left": 6}))
    assert (run.status, run.steps.count(), "MAX_TRANSITIONS (5)" in run.error) == ("failed", 5, True)


def test_a_large_state_is_stored_and_read_once_for_all_branches(handler):
    copies = {}

    @handler
    def branch(state, item, index):
        copies[id(state)] = state

    run = finished(fan_out(branch).dispatch({"items": range(50_000), "ballast": "x" * 2**20}))
    assert (counts(run), len(copies)) == (("completed", 50_000, 0), 1)
    in_jobs = Job.objects.aggregate(size=Sum(Length("stored_item") + Length("stored_output")))["size"]
    assert in_jobs + len(run.stored_state) < 2 * 2**20


@pytest.mark.postgresql
def test_drain_scans_no_jobs_when_the_statistics_say_that_there_are_none():
    """Autovacuum leaves them so after an earlier test's rows have been rolled back."""
    sql("UPDATE pg_class SET reltuples = 0, relpages = 1000 WHERE relname LIKE 'django_queuety_job%%'")
    run = finished(fan_out(echo).dispatch({"items": range(2_000)}))
    [(scanned,)] = sql("SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'django_queuety_job'")
    assert counts(run) == ("completed", 2_000, 0) and scanned < 2_000
    assert sql("SHOW enable_seqscan") == [("on",)]

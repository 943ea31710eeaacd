"""Work and storage that must not grow: a tick's memory, a loop's outputs, and the cost of waiting in a line."""

import tracemalloc

from django.db import connection
from django.db.models import Sum
from django.db.models.functions import Length

from django_queuety import cancel_workflow, pause_workflow, resume_workflow, workflow
from django_queuety.engine import gates
from django_queuety.models import Job, RateLimit, Step
from django_queuety.store import cache, changes
from django_queuety.testing import drain
from django_queuety.units import SECOND
from tests.engine.driver import reports_for, single

KB = 1024


def test_a_ticks_memory_does_not_depend_on_how_many_large_runs_fall_due(driver, monkeypatch):
    monkeypatch.setattr(changes, "_MOST_BYTES", 1000 * KB)
    monkeypatch.setattr(cache, "_MAX_BYTES", 1000 * KB)
    worker, flow = driver(), workflow("large").then(single)
    for _ in range(60):
        flow.dispatch({"text": "x" * 300 * KB}, delay=100)
    worker.session.skew_us = 200 * SECOND
    tracemalloc.start()
    try:
        done, leases = 0, []
        while leases := worker.settle(reports_for(leases), slots=1).leases:
            done += 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert done == 60 and peak < 6000 * KB  # All the states at once are 18,000 KB.


def grow(state):
    lines = [*state["lines"], "x" * 100]
    return {"lines": lines, "_next_step": "grow" if len(lines) < state["turns"] else None}


def count(state):
    return {"n": state["n"] + 1, "_next_step": "count" if state["n"] < 30 else None}


def outputs(run):
    return [job.output for job in Job.objects.filter(step__workflow=run)]


def test_a_loop_keeps_the_large_outputs_of_its_latest_visits_and_all_small_ones(db):
    growing = workflow("growing").then(grow).dispatch({"lines": [], "turns": 200})
    counting = workflow("counting").then(count).dispatch({"n": 0})
    drain()
    growing.refresh_from_db()
    stored = Job.objects.filter(step__workflow=growing).aggregate(size=Sum(Length("stored_output")))["size"]
    assert len(growing.state["lines"]) == 200 and stored < 11 * len(growing.stored_state)
    assert [len(output["lines"]) for output in outputs(growing)[-5:]] == [196, 197, 198, 199, 200]
    assert [output["n"] for output in outputs(counting)] == list(range(1, 32))


def test_a_run_that_never_loops_keeps_every_output(db):
    flow = workflow("chain")
    for number in range(25):
        flow = flow.then(grow, name=str(number))
    run = flow.dispatch({"lines": ["x" * 2 * KB], "turns": 0})
    drain()
    assert [len(output["lines"]) for output in outputs(run)] == list(range(2, 27))


def paced(priority=0, **options):
    return workflow("paced", rate_limit="1/m", rate_key="api", priority=priority, **options).then(single).dispatch()


def take_turn(worker):
    """Let a minute pass. Returns the ids of the runs that start."""
    worker.session.skew_us += 61 * SECOND
    leases = worker.settle(slots=10).leases
    worker.settle(reports_for(leases))
    return [lease.assignment.workflow_id for lease in leases if lease.assignment.plan.rate_key]


def step_rows():
    """On PostgreSQL with each row's version, which changes whenever the row is written."""
    version = {"version": "xmin::text" if connection.vendor == "postgresql" else "0"}
    return set(Step.every.extra(select=version).values_list())


def test_a_line_is_served_by_priority_and_only_its_head_is_written(driver):
    worker = driver(most_steps=4)
    runs = [paced() for _ in range(30)]
    assert take_turn(worker) == [runs[0].pk]
    urgent = paced(priority=5)
    assert not worker.settle(slots=10).leases
    for expected in (urgent, *runs[1:4]):
        before = step_rows()
        assert take_turn(worker) == [expected.pk]
        assert len(step_rows() - before) == 1
    assert 0 < worker.tick(slots=10).wake_in_us <= 60 * SECOND


def test_runs_that_leave_a_line_cost_no_turn_and_an_empty_line_wakes_nobody(driver):
    worker = driver()
    first, cancelled, paused, deleted, last = (paced() for _ in range(5))
    assert take_turn(worker) == [first.pk]
    cancel_workflow(cancelled), pause_workflow(paused), deleted.delete()
    assert take_turn(worker) == [last.pk]
    resume_workflow(paused)
    assert take_turn(worker) == [paused.pk]
    assert worker.tick(slots=10).wake_in_us is None


def test_a_head_whose_queue_nobody_serves_does_not_block_the_line(driver):
    first, elsewhere, last = paced(), paced(queue="elsewhere"), paced()
    assert take_turn(driver()) == [first.pk]
    worker = driver(queues=("default",))
    worker.session.skew_us = 61 * SECOND
    assert take_turn(worker) + take_turn(worker) == [last.pk]
    assert elsewhere.steps.get().ready


def test_a_line_whose_gate_was_not_restored_is_mended(driver):
    worker, runs = driver(), [paced(), paced()]
    take_turn(worker)
    RateLimit.objects.all().delete()
    gates.mend_lines(worker.session)
    assert take_turn(worker) == [runs[1].pk]

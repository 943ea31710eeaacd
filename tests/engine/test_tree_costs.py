"""What child runs, events and undos cost: a tick's statements, their plans, and an idle tick beside waiting runs."""

from collections import Counter
from contextlib import contextmanager

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_queuety import (
    approve_workflow,
    cancel_workflow,
    db,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    send_event,
    wake_workflow,
    workflow,
)
from django_queuety.engine.messages import End
from django_queuety.models import Workflow
from tests.engine.driver import branch, reports_for, single
from tests.engine.meter import measure, round_trips
from tests.engine.test_costs import AMPLE, assert_no_dearer, multiply  # noqa: F401

MOST_STATEMENTS = 40  # In a tick that has every kind of work to do.


def undo(state, output):
    """An undo to name in definitions. Nothing calls it."""


def undo_item(state, item, index, output):
    """The same, for `for_each`."""


CHILD = workflow("child").then(single, undo=undo).then(single)
LISTENER = workflow("listener").wait_for_event("go", timeout=3600).then(single)


def over(child, width, **options):
    flow = workflow("parent").for_each("items", child, stream_results=True, **options).wait_for_event("end")
    return flow.dispatch({"items": [0] * width})


class Scene:
    """A worker whose jobs end as a story says."""

    def __init__(self, worker):
        self.worker, self.ticks = worker, []

    def work(self, end=End.SUCCEEDED):
        """Tick until nothing is left to do. Every job ends in this way."""
        claims = []
        while True:
            with self.counting():
                tick = self.worker.tick(reports_for(claims, end), slots=AMPLE)
            claims = tick.leases
            if not (claims or tick.again or (tick.wake_in_us is not None and tick.wake_in_us <= 0)):
                return

    @contextmanager
    def counting(self):
        yield


class CountedScene(Scene):
    """`ticks` has the statements of each tick, and of each operation on a run."""

    @contextmanager
    def counting(self):
        with round_trips() as trips, CaptureQueriesContext(connection) as callers:
            yield
        self.ticks.append([sql for trip in trips for sql in trip] + [query["sql"] for query in callers])


def start_and_finish(scene, width):
    run = over(CHILD, width)
    scene.work()
    assert run.steps.first().succeeded == width


def cancel(scene, width):
    run = over(LISTENER, width)
    scene.work()
    with scene.counting():
        cancel_workflow(run)
    scene.work()
    assert run.children.filter(status="cancelled").count() == width


def pause_and_resume(scene, width):
    run = over(LISTENER, width)
    scene.work()
    for operate, status in ((pause_workflow, "paused"), (resume_workflow, "running")):
        with scene.counting():
            operate(run)
        scene.work()
        assert run.children.filter(status=status).count() == width


def fail_and_retry(scene, width):
    run = over(CHILD, width, fail_fast=False)
    scene.work(End.FATAL)
    with scene.counting():
        retry_workflow(run)
    scene.work()
    assert run.steps.first().succeeded == run.children.count() == width


def undo_and_retry_the_undos(scene, width):
    run = over(CHILD, width)
    scene.work()
    for operate, end, status in ((cancel_workflow, End.FATAL, "failed"), (retry_workflow, End.SUCCEEDED, "done")):
        with scene.counting():
            operate(run)
        scene.work(end)
        assert run.children.filter(undo_status=status).count() == width


def deliver_events(scene, width):
    run = over(LISTENER, width)
    scene.work()
    with transaction.atomic():
        for child in run.children.values_list("pk", flat=True):
            send_event(child, "go", idempotency_key=1)
    scene.work()
    assert run.steps.first().succeeded == width


STORIES = [start_and_finish, cancel, pause_and_resume, fail_and_retry, undo_and_retry_the_undos, deliver_events]


@pytest.mark.postgresql
@pytest.mark.parametrize("story", STORIES)
def test_the_statements_of_a_tick_do_not_grow_with_its_children(driver, story):
    """A thousand take several batches, so one tick may start some, answer for others and finish yet others."""

    def ticks(width):
        scene = CountedScene(driver())
        scene.worker.tick()  # The first tick also sets the connection up.
        story(scene, width)
        return scene.ticks

    def sizes(ticks):
        """A tick asks for ids only when its reserve has run out, so those statements are left out."""
        return [sum("nextval" not in sql for sql in statements) for statements in ticks]

    def most_repeats(ticks):
        return max(max(Counter(statements).values()) for statements in ticks)

    one, one_batch, thousand = ticks(1), ticks(100), ticks(1000)
    assert sizes(one_batch) == sizes(one)
    assert most_repeats(thousand) <= most_repeats(one) + 1
    assert max(map(len, thousand)) <= MOST_STATEMENTS
    assert len(thousand) <= 4 * len(one)


def exercise(worker):
    """Everything that trees, waits and undos have the database do."""
    scene = Scene(worker)
    with measure(worker.session, db.borrow()) as measured:
        for story in STORIES:
            story(scene, 2)
        race = workflow("race").for_each("items", branch, mode="first_success", undo=undo_item)
        run = (
            race.wait_for_approval("review").sleep(3600).wait_for_event("end").dispatch({"items": [0, 0]}, unique_key=1)
        )
        scene.work()
        wake_workflow(approve_workflow(run))
        cancel_workflow(run)
        scene.work()
    assert Workflow.objects.get(pk=run.pk).undo_status == "done"
    return measured


def test_no_statement_scans_a_table_or_costs_more_on_full_ones(driver, multiply):  # noqa: F811
    veteran = driver()
    empty = exercise(veteran)
    assert not empty.scans, "\n".join(set(empty.scans))
    waiting = workflow("w").wait_for_event("go", timeout=3600).dispatch()
    veteran.settle()
    multiply(waiting, 10_000, jobs=1)
    assert_no_dearer(exercise(veteran), empty)  # It made its plans while the tables were empty.


@pytest.mark.parametrize(
    "flow",
    [
        workflow("w").sleep(3600),
        workflow("w").wait_for_event("go"),
        workflow("w").wait_for_approval("review", timeout=3600),
        workflow("w").then(LISTENER),
    ],
    ids=["sleep", "event", "approval", "child"],
)
def test_an_idle_tick_costs_the_same_beside_many_waiting_runs(driver, multiply, flow):  # noqa: F811
    worker = driver()

    def idle_tick():
        with measure(worker.session) as measured:
            tick = worker.tick(slots=AMPLE)
        assert not tick.leases and not tick.again
        return measured

    run = flow.dispatch()
    Scene(worker).work()
    beside_one = idle_tick()
    multiply(run, 10_000, jobs=1)
    beside_many = idle_tick()
    assert beside_many.statements == beside_one.statements
    assert_no_dearer(beside_many, beside_one)

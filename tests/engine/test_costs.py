"""What the hot statements cost: their number for a batch, their plans, and their work on full tables."""

from contextlib import contextmanager

import pytest
from django.db import connection, transaction

from django_queuety import db, workflow
from django_queuety.engine import presence
from django_queuety.engine.messages import End
from django_queuety.engine.stamp import stamp
from django_queuety.job_ids import STRIDE
from django_queuety.models import Job, Step, Workflow
from django_queuety.units import SECOND
from tests.engine.driver import branch, reducer, reports_for, single
from tests.engine.meter import measure, round_trips

AMPLE = 10_000
_GAP = 1_000_000  # Between the ids of copies and those that a sequence will hand out.


def fan_out(**options):
    return workflow("costs", backoff=[0], max_attempts=2).for_each("items", branch, "found", **options)


def copy_rows(template, first, count, **expressions):
    """Insert copies of a row, with these columns changed. `n` runs from `first`."""
    table, columns = template._meta.db_table, [field.column for field in template._meta.concrete_fields]
    names = ", ".join(f'"{column}"' for column in columns)
    values = ", ".join(expressions.get(column, f'"{column}"') for column in columns)
    with connection.cursor() as cursor:
        cursor.execute(
            f"WITH RECURSIVE numbers (n) AS (SELECT CAST({first} AS bigint) UNION ALL SELECT n + 1 FROM numbers"
            f" WHERE n < {first + count - 1}) INSERT INTO {table} ({names})"
            f" SELECT {values} FROM {table}, numbers WHERE id = {template.pk}"
        )


@pytest.fixture
def multiply(transactional_db):
    """`multiply(run, count)` copies a run of one step. With `jobs`, each copy gets so many copies of its first job."""
    spans = []

    def multiply(run, count, jobs=0):
        step = run.steps.get()
        first = max(Workflow.objects.latest("pk").pk, Step.every.latest("pk").pk) + _GAP
        spans.append((first, first + count - 1))
        copy_rows(run, first, count, id="n")
        copy_rows(step, first, count, id="n", workflow_id="n", served_us="served_us + n")
        if jobs:
            owner, index = f"({first} + n / {jobs})", f"(n - n / {jobs} * {jobs})"
            job = step.jobs.first()
            copy_rows(job, 0, count * jobs, id=f"{owner} * {STRIDE} + {index}", step_id=owner, index=index)

    yield multiply
    with connection.cursor() as cursor:  # The copies are not for the invariant checker.
        for model, column in ((Job, "step_id"), (Step, "workflow_id"), (Workflow, "id")):
            cursor.executemany(f"DELETE FROM {model._meta.db_table} WHERE {column} BETWEEN %s AND %s", spans)


def finish(worker, claims):
    while claims:
        claims = worker.tick(reports_for(claims), slots=AMPLE).leases


def exercise(worker):
    """Everything that a busy worker has the database do."""
    runs = [
        fan_out(reducer_class=reducer).then(single).dispatch({"items": [0] * 4}),
        fan_out(mode="quorum", quorum=2, concurrency=3).dispatch({"items": [0] * 6}),
        fan_out(rate_limit="1000000/s", max_failures=9, deadline=100).dispatch({"items": [0] * 4}),
        fan_out(atomic=True, mode="first_success").dispatch({"items": [0]}),
    ]
    with measure(worker.session, db.borrow()) as meter:
        worker.beat()
        claims = worker.tick(slots=AMPLE).leases
        claims = worker.tick(reports_for(claims, End.FAILED), slots=AMPLE, wait_for=claims[0].assignment.step_id).leases
        assert not presence.find_strays(worker.session, worker.id, {claim.key for claim in claims}, judge_others=True)
        presence.view_steps(worker.session, [claim.assignment.step_id for claim in claims])
        [atomic] = [claim for claim in claims if claim.assignment.plan.atomic]
        with (session := db.borrow()).transaction():
            assert stamp(session, atomic.assignment.step_id, 0, atomic.token, "null", 1, {})
        finish(worker, [claim for claim in claims if not claim.assignment.plan.options.deadline])
        worker.session.skew_us += 200 * SECOND
        worker.tick(slots=AMPLE)
        worker.session.skew_us = 0
        worker.tick(reports_for(claims, End.RETURNED))  # The handlers that the deadline overtook have stopped.
        worker.tick(slots=AMPLE)
    assert [Workflow.objects.get(pk=run.pk).status for run in runs] == ["completed"] * 4
    assert meter.statements > 30
    return meter


def assert_no_dearer(full, empty):
    assert not full.scans, "\n".join(set(full.scans))
    if connection.vendor == "postgresql":
        assert full.rows <= empty.rows * 1.2
    assert full.work <= empty.work * (2.5 if connection.vendor == "postgresql" else 1.2)  # Indexes grow deeper.


@pytest.mark.parametrize("queues", [(), ("default", "other")])
def test_finished_jobs_and_delayed_runs_cost_nothing(driver, multiply, queues):
    """100,000 finished jobs and 10,000 delayed runs, on tables that were never analysed."""
    veteran = driver(queues=queues)
    empty = exercise(veteran)
    assert not empty.scans, "\n".join(empty.scans)
    finished = fan_out().dispatch({"items": [0]})
    finish(veteran, veteran.tick(slots=1).leases)
    multiply(finished, 10_000, jobs=10)
    multiply(fan_out().dispatch({"items": [0]}, delay=3600), 10_000)
    assert_no_dearer(exercise(veteran), empty)  # It made its plans while the tables were empty.
    assert_no_dearer(exercise(driver(queues=queues)), empty)


@pytest.mark.postgresql
@pytest.mark.parametrize("earlier_runs", [0, 1, 30])
def test_plans_made_from_a_new_site_s_statistics_do_no_harm_later(driver, multiply, earlier_runs):
    worker = driver()
    for _ in range(earlier_runs):
        fan_out().dispatch({"items": [0]})
    finish(worker, worker.tick(slots=AMPLE).leases)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
    empty = exercise(worker)
    finished = fan_out().dispatch({"items": [0]})
    finish(worker, worker.tick(slots=1).leases)
    multiply(finished, 5_000, jobs=4)
    assert_no_dearer(exercise(worker), empty)


@pytest.mark.parametrize(("queues", "crowded"), [((), "default"), (("default",), "default"), (("default",), "other")])
def test_a_backlog_is_neither_sorted_nor_walked(driver, multiply, queues, crowded):
    worker = driver(queues=queues, most_steps=4)
    template = fan_out(queue=crowded).dispatch({"items": [0]})

    def claim_four():
        for _ in range(4):
            fan_out(priority=1).dispatch({"items": [0]})
        with measure(worker.session) as meter:
            assert len(worker.tick(slots=4).leases) == 4
        return meter

    short = claim_four()
    multiply(template, 10_000)
    assert_no_dearer(claim_four(), short)


def test_a_claim_costs_the_same_late_in_a_wide_step_with_many_retries_waiting(driver):
    worker = driver()
    fan_out(max_attempts=3).dispatch({"items": [0] * 10_000})

    def one_round():
        with measure(worker.session) as meter:
            claims = worker.tick(slots=4).leases
            worker.tick(reports_for(claims))
        assert [attempt for _, _, attempt in claims[0].branches] == [2] * 4
        return meter

    worker.tick(reports_for(worker.tick(slots=4).leases, End.FAILED))
    early = one_round()
    finish_some = worker.tick(slots=4_000).leases
    worker.tick(reports_for(worker.tick(reports_for(finish_some), slots=4_000).leases, End.FAILED))
    assert_no_dearer(one_round(), early)


@contextmanager
def old_snapshot():
    with transaction.atomic():
        with connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        Job.objects.exists()
        yield
        assert not Job.objects.exists()


@pytest.mark.postgresql
def test_an_old_snapshot_does_not_slow_claims_with_each_branch_done(driver):
    """Each transaction leaves one version of the step's row, whatever the number of branches in it."""
    worker, run = driver(), fan_out(stream_results=True).dispatch({"items": list(range(20_000))})

    def one_round():
        with measure(worker.session) as meter:
            worker.tick(reports_for(worker.tick(slots=10).leases))
        return meter

    with old_snapshot():
        early, claims = one_round(), []
        for _ in range(19):
            claims = worker.tick(reports_for(claims), slots=1000).leases
        worker.tick(reports_for(claims))
        assert_no_dearer(one_round(), early)
        finish(worker, worker.tick(slots=AMPLE).leases)
    run.refresh_from_db()
    assert [entry["item"] for entry in run.state["found"]["results"]] == list(range(20_000))


def statements_of_each_tick(worker, flow, runs, width, ends):
    for _ in range(runs):
        flow.dispatch({"items": [0] * width})
    counts, reports = [], {}
    for end in [*ends, None]:
        with round_trips() as trips:
            claims = worker.tick(reports, slots=AMPLE).leases
        counts.append((len(trips), sum(map(len, trips))))
        reports = {} if end is None else reports_for(claims, end)
    assert not claims
    return counts


@pytest.mark.postgresql
@pytest.mark.parametrize(
    ("flow", "ends", "most_trips", "most_statements"),
    [
        (fan_out(reducer_class=reducer).then(single), [End.SUCCEEDED] * 3, 3, 10),
        (fan_out(), [End.FAILED, End.SUCCEEDED], 4, 11),
        (fan_out(), [End.FATAL], 4, 12),
        (fan_out(mode="quorum", quorum=2), [End.SUCCEEDED], 3, 11),
        (fan_out(mode="first_success", concurrency=1), [End.SUCCEEDED], 3, 10),
        (fan_out(mode="first_success", concurrency=2), [End.FAILED, End.SUCCEEDED], 4, 12),
    ],
    ids=["chain", "retried", "failed", "quorum", "losers never started", "losers waiting to retry"],
)
def test_a_batch_takes_as_many_statements_for_200_runs_as_for_one(driver, flow, ends, most_trips, most_statements):
    worker = driver()
    worker.tick()  # The first tick also sets the connection up.
    one = statements_of_each_tick(worker, flow, 1, 3, ends)
    assert statements_of_each_tick(worker, flow, 200, 3, ends) == one
    assert max(trips for trips, _ in one) <= most_trips
    assert max(statements for _, statements in one) <= most_statements

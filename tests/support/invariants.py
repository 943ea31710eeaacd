"""What must hold after every scenario, read from one snapshot so that workers may still be running."""

import json
from collections import Counter, defaultdict

import pytest
from django.db import connection, transaction

from django_queuety.job_ids import STRIDE
from django_queuety.leases import Leases
from django_queuety.models import Job, RateLimit, Step, Workflow
from django_queuety.vocabulary import LIVE

ASIDES = ("on_failure", "signal", "undo", "undo_each")


@pytest.fixture(autouse=True)
def invariants(request):
    """Import this into a conftest.py to check after each of its tests that uses the database."""
    marker = request.node.get_closest_marker("django_db")
    uses_database = marker or {"db", "transactional_db"} & set(request.fixturenames)
    if uses_database:
        request.getfixturevalue("_django_db_helper")  # So that this is torn down before the rows are.
    yield
    if uses_database:
        check_invariants()


def check_invariants():
    """Returns the runs that it checked, as `read_runs` does."""
    runs = read_runs()
    for run in runs:
        check_run(run)
    return runs


def read_runs(first=0, last=2**62):
    """The runs with these ids, each with its `all_steps`, and those with their `all_jobs`."""
    outermost = not connection.in_atomic_block
    with transaction.atomic():
        if outermost and connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        runs = list(Workflow.objects.filter(pk__range=(first, last)).defer("stored_state"))
        lines = set(RateLimit.objects.filter(line_us__gt=0).values_list("pk", flat=True))
        steps, jobs = defaultdict(list), defaultdict(list)
        for step in Step.every.filter(workflow_id__gte=first, workflow_id__lte=last):
            steps[step.workflow_id].append(step)
            step.lines = lines
        wanted = Job.objects.filter(step__workflow__id__range=(first, last)) if first else Job.objects
        for job in wanted.values_list("id", "step_id", "index", "status", "token", "due_us", "cause", named=True):
            jobs[job.step_id].append(job)
    for run in runs:
        run.all_steps = steps.pop(run.pk, [])
        for step in run.all_steps:
            step.all_jobs = jobs.pop(step.pk, [])
    assert not steps, f"steps without a run: {list(steps)}"
    assert not jobs, f"jobs without a step: {list(jobs)}"
    return runs


def check_run(run):
    _check_order(run, run.all_steps)
    for step in run.all_steps:
        _check_step(run, step, step.all_jobs)


def _check_order(run, steps):
    assert [step.number for step in steps] == list(range(run.step_count)), f"{run}: its steps are not numbered in order"
    assert (run.finished_at is None) == (run.status in LIVE), f"{run}: finished_at does not match {run.status}"
    main = [step for step in steps if step.kind not in ASIDES]
    visits = [step.visit for step in main if step.kind != "reducer"]
    assert visits == list(range(1, run.visits + 1)), f"{run}: a visit is missing or was made twice: {visits}"
    reduced = [step.visit for step in main if step.kind == "reducer"]
    assert len(reduced) == len(set(reduced)), f"{run}: a step was joined twice"
    assert main[-1].number == run.current_number, f"{run}: it is not at its last step"
    assert all(step.status == "succeeded" for step in main[:-1]), f"{run}: it went past a step that had not succeeded"
    allowed = {"completed": ["succeeded"], "failed": ["failed", "succeeded"], "cancelled": ["cancelled", "succeeded"]}
    assert main[-1].status in allowed.get(run.status, ["running"]), f"{run}: {run.status} at a {main[-1].status} step"
    endings = [
        step.name
        for step in steps
        if step.name in ("workflow_completed", "workflow_cancelled") and step.kind == "signal"
    ]
    assert len(endings) <= 1, f"{run}: it ended twice"
    cleaning = [step for step in steps if step.kind == "on_failure" and step.status == "running"]
    assert len(cleaning) == (run.cleanup == "running"), f"{run}: cleanup is {run.cleanup!r}"
    assert run.cleanup != "owed" or main[-1].busy, f"{run}: on_failure is owed, and nothing will start it"


def _check_step(run, step, jobs):
    name = f"{run}, step {step.number} ({step.name})"
    assert [job.index for job in jobs] == list(range(step.expanded)), f"{name}: rows are missing"
    assert all(job.id == step.pk * STRIDE + job.index for job in jobs), f"{name}: a job has the wrong id"
    leases = Leases(step.leases)
    held = {index: token for token in leases.owners() for index in leases.held(token)}
    assert len(held) == step.running, f"{name}: running does not match its leases"
    stopping = Leases(step.stopping).all_held()
    assert step.busy == bool(held or stopping), f"{name}: busy does not match its leases"
    assert not stopping & held.keys(), f"{name}: a branch runs again before it has stopped"
    for index, token in held.items():
        # An atomic job records itself, a moment before its worker has it counted.
        assert jobs[index].status in (("running", "succeeded") if step.atomic else ("running",)), (
            f"{name}: {jobs[index]}"
        )
        assert jobs[index].token == token, f"{name}: {jobs[index]} is under lease {token}"
    counts = Counter(job.status for job in jobs if job.index not in held)
    assert (counts["succeeded"], counts["failed"], counts["running"]) == (step.succeeded, step.failed, 0), (
        f"{name}: counters {step.succeeded, step.failed} do not match rows {counts}"
    )
    causes = Counter(str(job.cause) for job in jobs if job.cause is not None)
    assert causes == json.loads(step.causes or "{}") and causes.total() == step.failed, f"{name}: causes are off"
    due = [job.due_us for job in jobs if job.due_us is not None]
    requeued = [job for job in jobs[: step.next_index] if job.status == "pending"]
    assert len(due) == len(requeued) and all(job.due_us for job in requeued), f"{name}: a waiting job is not due"
    assert not due or step.retry_us <= min(due), f"{name}: it will wake too late"
    assert (step.winner_index is None) == (not step.succeeded), f"{name}: the winner does not match the successes"

    if step.status in ("succeeded", "cancelled"):
        assert not held and not counts["pending"], f"{name}: it has ended, but some of its jobs have not"
    if step.status == "succeeded":
        needed = {"all": step.total - step.failed, "first_success": 1, "quorum": step.quorum}[step.mode]
        assert step.succeeded == needed, f"{name}: it settled with {step.succeeded} successes"
    assert step.gate is None or (step.waits_for == "turn" and not step.ready), f"{name}: it is in a line for nothing"
    if step.status != "running":
        assert not step.ready, f"{name}: it has ended, but is still offered to workers"
    elif step.kind in ASIDES or (run.status == "running" and not run.cleanup):
        in_line = step.gate in step.lines
        assert step.ready or step.wake_us is not None or step.busy or in_line, f"{name}: nothing is due or owned"
    else:
        assert not step.ready, f"{name}: it is offered to workers while its run is held"
        assert not step.may_start, f"{name}: it does not say that its run is held"

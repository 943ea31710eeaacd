"""What must hold after every scenario, read from one snapshot so that workers may still be running."""

import json
from collections import Counter, defaultdict

import pytest
from django.db import connection, transaction
from django.db.models import Q

from django_queuety.job_ids import STRIDE
from django_queuety.leases import NOBODY, Leases, to_ranges
from django_queuety.models import Event, InboxEntry, Job, RateLimit, Step, Workflow
from django_queuety.vocabulary import LIVE

UNDOS = ("undo", "undo_each")
ASIDES = ("on_failure", "signal", *UNDOS)
WAITS = ("sleep", "event", "approval")
_ALL_UNDONE = -1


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
    """The trees whose roots have these ids, as one list of runs.

    Each run has its `all_steps`, `all_events`, `mail` and `all_children`, and a child has its `parent_run`.
    Each step has its `all_jobs`.
    """
    outermost = not connection.in_atomic_block
    with transaction.atomic():
        if outermost and connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        trees = Workflow.objects.filter(Q(pk__range=(first, last), root_id=None) | Q(root_id__range=(first, last)))
        runs = {run.pk: run for run in trees.defer("stored_state").order_by("pk")}
        # A reader of all runs also reads the rows that belong to none.
        theirs = Q(workflow__in=trees) if first else Q()
        lines = set(RateLimit.objects.filter(line_us__gt=0).values_list("pk", flat=True))
        steps = _group("workflow_id", Step.every.filter(theirs))
        events = _group("workflow_id", Event.objects.filter(theirs).defer("stored_payload"))
        mail = _group("workflow_id", InboxEntry.objects.filter(theirs).defer("body").order_by("pk"))
        wanted = Job.objects.filter(step__workflow__in=trees) if first else Job.objects
        columns = ("id", "step_id", "index", "status", "token", "due_us", "cause")
        jobs = _group("step_id", wanted.values_list(*columns, named=True))
    children = _group("parent_id", runs.values())
    for run in runs.values():
        run.all_steps, run.all_events, run.mail = steps.pop(run.pk, []), events[run.pk], mail[run.pk]
        run.parent_run, run.all_children = runs.get(run.parent_id), children[run.pk]
        for step in run.all_steps:
            step.all_jobs, step.lines, step.held = jobs.pop(step.pk, []), lines, _tokens(step.leases)
    assert not steps, f"steps without a run: {list(steps)}"
    assert not jobs, f"jobs without a step: {list(jobs)}"
    return list(runs.values())


def _group(field, rows):
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, field)].append(row)
    return groups


def _tokens(stored_leases):
    """The token of each branch that is under a lease, by index."""
    leases = Leases(stored_leases)
    return {index: token for token in leases.owners() for index in leases.held(token)}


def undo_target(step):
    """The id of the step that an undo step undoes, and the indexes of the branches."""
    target = json.loads(step.argument)
    return target["step_id"], [index for span in to_ranges(target["bounds"]) for index in span]


def check_run(run):
    _check_order(run, run.all_steps)
    for step in run.all_steps:
        _check_step(run, step, step.all_jobs)
    _check_events(run)
    _check_undo(run)
    _check_as_parent(run)
    _check_as_child(run)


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
    held, owners = step.held, Leases(step.leases).owners().values()
    assert all((owner == NOBODY) == step.is_parked for owner in owners), f"{name}: a lease has the wrong owner"
    assert not (step.is_parked and step.ready), f"{name}: it needs no slot, but is offered to workers"
    assert len(held) == step.running, f"{name}: running does not match its leases"
    stopping = Leases(step.stopping).all_held()
    assert step.busy == bool((held and not step.is_parked) or stopping), f"{name}: busy does not match its leases"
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
        is_due = step.ready or step.wake_us is not None or step.gate in step.lines
        # The end of an `on_failure` job reaches the step that it has held up through the inbox.
        is_told = step.waits_for == "cleanup" and run.mail
        assert is_due or is_told or step.busy or held, f"{name}: nothing is due or owned"
        if step.deadline_us is not None and step.may_start:
            assert step.wake_us is not None and step.wake_us <= step.deadline_us, f"{name}: it will miss its time"
    else:
        assert not step.ready, f"{name}: it is offered to workers while its run is held"
        assert not step.may_start, f"{name}: it does not say that its run is held"


def _check_events(run):
    steps = {step.pk: step for step in run.all_steps if step.kind == "event"}
    readers = [event.read_by for event in run.all_events if event.read_by is not None]
    assert len(readers) == len(set(readers)), f"{run}: one visit took two events"
    assert all(pk in steps and steps[pk].succeeded for pk in readers), f"{run}: an event was taken, and is lost"
    unread = {event.name for event in run.all_events if event.read_by is None}
    for step in steps.values():
        if unread and step.running and step.may_start and not run.mail:
            assert run.plan_of(step).settings["event"] not in unread, f"{run}: nothing will make it read its event"


def _check_undo(run):
    steps = {step.pk: step for step in run.all_steps}
    undos = [step for step in run.all_steps if step.kind in UNDOS]
    undone = Counter()
    for step in undos:
        assert (step.undo_mark == "active") == (not step.settled), f"{run}: undo step {step.number} has the wrong mark"
        visit_id, indexes = undo_target(step)
        undone.update((visit_id, index) for index in indexes)
        unstopped = steps[visit_id].held.keys() | _tokens(steps[visit_id].stopping).keys()
        assert unstopped.isdisjoint(indexes), f"{run}: undo step {step.number} has overtaken a handler"
    assert max(undone.values(), default=1) == 1, f"{run}: a branch is undone twice"
    assert not (run.is_undone and run.is_live), f"{run}: it goes on although it is undone"

    statuses = {step.status for step in undos}
    has_losers = any(step.undo_mark == "losers" for step in run.all_steps)
    has_visits_left = run.undo_number not in (None, _ALL_UNDONE)
    if "running" in statuses or has_losers or (has_visits_left and "failed" not in statuses):
        allowed = ["running"]
    elif "failed" in statuses:
        allowed = ["failed"]
    else:
        allowed = ["done"] if undos or run.is_undone else ["done", None]
    assert run.undo_status in allowed, f"{run}: undo_status is {run.undo_status!r}, with undo steps {statuses}"
    if run.undo_status == "running" and "running" not in statuses:
        is_awaiting = run.cleanup or any(step.busy for step in run.all_steps)
        assert is_awaiting, f"{run}: it has more to undo, and nothing will start that"


def _check_as_parent(run):
    """Each branch that is parked for a child has one question, or one answer, outstanding."""
    current = Counter(child.parent_job_id for child in run.all_children if child.parent_job_id is not None)
    assert max(current.values(), default=1) == 1, f"{run}: a branch has two current children"
    outstanding = Counter((child.asking_job_id, child.asking_token) for child in run.all_children)
    orders = [entry for child in run.all_children for entry in child.mail]
    outstanding.update((entry.job_id, entry.token) for entry in [*run.mail, *orders])
    replaced = {entry.job_id for entry in run.mail if entry.verb == "replace"}
    for step in run.all_steps:
        for index, token in step.held.items() if step.is_parked and step.kind not in WAITS else ():
            name, job_id = f"{run}, step {step.number}, branch {index}", step.job_id(index)
            assert outstanding[job_id, token] == 1, f"{name}: {outstanding[job_id, token]} answers are to come"
            assert step.kind in UNDOS or job_id in current or job_id in replaced, f"{name}: it has no child"


def _check_as_child(run):
    parent = run.parent_run
    if run.parent_id is None:
        assert (run.root_id, run.parent_job_id, run.question) == (None, None, None), f"{run}: it has no parent"
        assert run.hold in (None, "key"), f"{run}: it is held by a parent that it does not have"
        return
    assert parent, f"{run}: its parent is gone"
    assert run.root_id == (parent.root_id or parent.pk), f"{run}: it has the wrong root"
    if run.question:
        has_no_answer = run.is_live if run.question == "result" else run.undo_status == "running"
        assert has_no_answer, f"{run}: it owes its parent an answer to {run.question!r}, and nothing will send that"
    assert run.hold is None or run.status == "paused", f"{run}: it is held, but {run.status}"
    if not run.is_live:
        return
    assert run.question == "result" and run.parent_job_id, f"{run}: it is live, and would answer nobody"
    verbs = [entry.verb for entry in run.mail]
    if not {"cancel", "undo"}.intersection(verbs):
        step_id, index = divmod(run.parent_job_id, STRIDE)
        [step] = [step for step in parent.all_steps if step.pk == step_id]
        assert step.held.get(index) == run.asking_token, f"{run}: it has outlived its branch"
        is_held = [run.hold is not None, *(verb == "hold" for verb in verbs if verb in ("hold", "release"))][-1]
        assert is_held != step.may_start, f"{run}: its hold is {run.hold!r}, under {parent.status} {parent}"

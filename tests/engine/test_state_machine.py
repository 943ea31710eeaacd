"""Random histories, played on the real engine and on `model`, which must agree after every move.

For a long hunt: QUEUETY_TEST_EXAMPLES=2000 pytest tests/engine/test_state_machine.py --timeout 0
"""

import os
from collections import Counter, defaultdict
from contextvars import copy_context
from dataclasses import replace

import pytest
from django.db import connection, transaction
from django.test import override_settings
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import django_queuety
from django_queuety import InvalidTransition, codec, context, db, workflow
from django_queuety.engine import presence, schedule
from django_queuety.engine.messages import End, Outcome
from django_queuety.engine.stamp import stamp
from django_queuety.engine.suspects import Suspects
from django_queuety.models import Attempt, Job, RateLimit, Step, Worker, Workflow
from django_queuety.units import SECOND, monotonic_us
from tests.app.models import Account, Entry
from tests.engine import driver as handlers
from tests.engine import model
from tests.support.invariants import check_invariants
from tests.support.refusals import refusing

HOUR = 3600  # So long that the real time which passes never matters.
AMPLE = 1000
REFUSED = "an output that the database refuses"
ENDS = {
    "succeeded": End.SUCCEEDED,
    "failed": End.FAILED,
    "fatal": End.FATAL,
    "deferred": End.DEFERRED,
    "returned": End.RETURNED,
    "interrupted": End.INTERRUPTED,
    "crashed": End.CRASHED,
}


def coherent(spec):
    """Without the options that its mode refuses."""
    spec = replace(spec, quorum=spec.quorum if spec.mode == "quorum" else None)
    if spec.mode == "parallel":
        unset = dict.fromkeys(["concurrency", "deadline", "batch_size"])
        return replace(spec, max_failures=0, stream_results=False, reducer=False, **unset)
    return spec if spec.mode == "all" else replace(spec, max_failures=0, fail_fast=True)


def one_of(*values):
    return st.sampled_from(values)


specs = st.builds(
    model.Spec,
    width=one_of(3, 6, 2, 5, 8, 1, 0),
    mode=one_of("all", "quorum", "first_success", "all", "quorum", "parallel"),
    quorum=one_of(2, 3, 1),
    max_attempts=one_of(1, 2),
    concurrency=one_of(None, None, 1, 2),
    rate_key=one_of(None, None, None, "api"),
    max_failures=one_of(0, 0, 1, "50%"),
    deadline=one_of(None, None, 0.5, 2.5),
    batch_size=one_of(None, None, 2),
    unique_key=one_of(None, "only"),
    delay=one_of(0, 0, 0, 1),
).map(coherent)
workers, picks, slots = one_of(0, 1), st.integers(0, 7), one_of(AMPLE, 1, 2, 3, 0)
hows = st.sampled_from(["succeeded"] * 4 + ["fatal", "failed", "jumped", "unsure", *ENDS])
endings = st.lists(st.tuples(picks, hows), max_size=4)


def define(spec):
    flow = workflow("machine", max_attempts=spec.max_attempts, backoff=[model.BACKOFF * HOUR], atomic=spec.atomic)
    flow = flow.then(handlers.single, name="first") if spec.first else flow
    options = {"rate_limit": "1/h", "rate_key": spec.rate_key} if spec.rate_key else {}
    if spec.mode == "parallel":
        flow = flow.parallel([handlers.single] * 3, name="fan", fail_fast=spec.fail_fast, **options)
    else:
        names = ["quorum", "concurrency", "batch_size", "stream_results"]
        names += ["max_failures", "fail_fast"] if spec.mode == "all" else []
        options |= {name: getattr(spec, name) for name in names}
        options["deadline"] = spec.deadline and spec.deadline * HOUR
        options["reducer_class"] = handlers.reducer if spec.reducer else None
        flow = flow.for_each("items", handlers.branch, "found", spec.mode, name="fan", **options)
    flow = flow.then(handlers.single, name="last")
    return flow.on_failure(handlers.cleanup) if spec.on_failure else flow


def stored_output(attempt):
    stage = attempt.branch.stage
    if stage.fans and stage.run.spec.mode != "parallel":
        return codec.encode(attempt.serial)
    jump = {"_next_step": "fan"} if attempt.jumps else {}
    return codec.join_state(codec.encode_state(model.update_for(attempt) | jump))


def stage_name(kind, name):
    return {"reducer": "reducer", "on_failure": "cleanup"}.get(kind, name)


class Machine(RuleBasedStateMachine):
    def __init__(self, drivers, account):
        super().__init__()
        with transaction.atomic(), connection.cursor() as cursor:
            for table in (Attempt, Job, Step, Workflow, RateLimit, Entry):
                cursor.execute(f"DELETE FROM {table._meta.db_table}")
        self.drivers, self.account, self.model = drivers, account, model.Model()
        self.ids, self.runs = {}, {}  # Between the model's runs and the database's.
        self.claims = {}  # Of every attempt so far.
        self.owners = {}
        self.in_hand = [[], []]  # Attempts that each worker thinks it runs, rightly or not.
        self.outbox = [[], []]
        self.agreed = False
        for driver in drivers:
            driver.beat()
            driver.engine.suspects = Suspects()
        self.wait(0)

    @initialize(spec=specs, room=slots)
    def begin(self, spec, room):
        self.dispatch(spec)
        self.work(0, [], room)

    @rule(spec=specs)
    def dispatch(self, spec):
        if sum(run.status in ("running", "paused") for run in self.model.runs) >= 3:
            return  # Not a precondition: what Hypothesis draws must not depend on the engine's choices.
        self.agreed = False
        run = self.model.dispatch(spec)
        state = {} if spec.first else {"items": model.items_for(spec, 0)}
        stored = define(spec).dispatch(state, unique_key=spec.unique_key, delay=spec.delay * HOUR)
        assert self.ids.setdefault(run, stored.pk) == stored.pk
        assert self.runs.setdefault(stored.pk, run) is run
        self.compare()

    @rule(worker=workers, ended=endings, room=slots)
    def work(self, worker, ended, room):
        self.end_attempts(worker, ended)
        self.tick(worker, room)

    @rule(rounds=st.lists(st.tuples(endings, slots), min_size=1, max_size=3))
    def work_on_both(self, rounds):
        for ended, room in rounds:
            self.work(int(len(self.in_hand[1]) > len(self.in_hand[0])), ended, room)

    @rule(worker=workers, ended=endings)
    def end_attempts(self, worker, ended):
        """Handlers end, and their worker has yet to say so."""
        hand = self.in_hand[worker]
        for pick, how in ended:
            if hand:
                self.end(worker, hand.pop(pick % len(hand)), how)

    @rule(worker=workers, ended=endings, room=slots, comes_back=st.booleans())
    def lose_worker(self, worker, ended, room, comes_back):
        """One that comes back still has its attempts, and reports them late."""
        self.end_attempts(worker, ended)
        Worker.objects.filter(pk=self.drivers[worker].id).update(expires_us=0)
        self.reclaim(1 - worker, worker, "abandoned", room)
        self.drivers[worker].beat()
        if not comes_back:
            self.in_hand[worker], self.outbox[worker] = [], []
            self.drivers[worker].engine.suspects = Suspects()

    @rule(worker=workers, pick=picks)
    def have_a_write_refused(self, worker, pick):
        """The job whose output is refused fails for good, and nothing else is any different."""
        self.tick(worker, 0)
        hand = self.in_hand[worker]
        if hand:
            self.agreed = False
            attempt = hand.pop(pick % len(hand))
            tick = self.drivers[worker].settle(
                handlers.reports_for_one(self.claims[attempt], attempt.branch.index, REFUSED)
            )
            assert not tick.unrecorded
            self.model.tick([(attempt, "fatal")])
            self.tick(worker, 0)

    @rule(pick=picks, in_sql=st.booleans(), spec=specs)
    def delete(self, pick, in_sql, spec):
        """Workers may still hold its jobs. Another run takes its place, so that there is always one to operate on."""
        self.agreed = False
        run = self.model.runs[pick % len(self.model.runs)]
        self.model.delete(run)
        if in_sql:
            db.borrow().query(f"DELETE FROM {Workflow._meta.db_table} WHERE id = :id", id=self.ids[run])
        else:
            Workflow.objects.filter(pk=self.ids[run]).delete()
        self.compare()
        self.dispatch(spec)

    @rule(worker=workers, ended=endings, room=slots)
    def lose_the_answer_to_a_commit(self, worker, ended, room):
        """The worker sends the same results again, and does not know what it claimed."""
        self.end_attempts(worker, ended)
        hand, outbox = list(self.in_hand[worker]), list(self.outbox[worker])
        self.tick(worker, room)
        self.in_hand[worker], self.outbox[worker] = hand, outbox
        self.reclaim(worker, worker, "forgotten", 0)

    @rule(verb=one_of("retry", "pause", "resume", "cancel", "pause", "resume"), pick=picks)
    def operate(self, verb, pick):
        self.agreed = False
        run = self.model.runs[-1 - pick % len(self.model.runs)]
        operation = getattr(django_queuety, f"{verb}_workflow")
        if self.model.operate(verb, run):
            operation(self.ids[run])
        else:
            with pytest.raises(InvalidTransition):
                operation(self.ids[run])
        self.compare()

    @rule()
    def revive(self):
        for pick, run in enumerate(reversed(self.model.runs)):
            if verb := {"failed": "retry", "paused": "resume"}.get(run.status):
                self.operate(verb, pick)

    @rule(hours=one_of(1, 1, 3))
    def wait(self, hours):
        self.model.now += hours
        context.skipped_us.set(self.model.now * HOUR * SECOND)
        for driver in self.drivers:
            driver.session.skew_us = context.skipped_us.get()

    def teardown(self):
        """Whatever came before, every run ends once handlers succeed."""
        if not self.agreed:
            return
        self.revive()
        for _ in range(100):
            for worker in (0, 1):
                self.work(worker, [(0, "succeeded")] * len(self.in_hand[worker]), AMPLE)
            if not any(self.in_hand):
                if not any(run.status == "running" or run.cleaning for run in self.model.runs):
                    return
                self.wait(1)
        raise AssertionError("A run is stuck.")

    def end(self, worker, attempt, how):
        self.agreed = False
        claim, stage = self.claims[attempt], attempt.branch.stage
        attempt.jumps = how == "jumped" and stage.name == "last"
        if how in ("succeeded", "jumped", "unsure"):
            committed = not stage.run.spec.atomic or self.commit(claim, attempt)
            # "unsure": the connection broke while the handler's transaction was committing.
            how = "succeeded" if committed and how != "unsure" else "interrupted"
        failure = handlers.BROKEN._replace(delay=model.DEFERRAL * HOUR)
        self.outbox[worker].append((attempt, how, stored_output(attempt) if how == "succeeded" else failure))
        self.agreed = True

    def commit(self, claim, attempt):
        session = db.borrow()
        with session.transaction():
            Entry.objects.create(account=self.account, amount=attempt.serial)
            output, needed = stored_output(attempt), claim.assignment.plan.needed
            accepted = stamp(session, claim.assignment.step_id, attempt.branch.index, claim.token, output, needed, {})
            session.flush()
            transaction.set_rollback(not accepted)
        assert accepted == self.model.commit(attempt)
        return accepted

    def reclaim(self, worker, owner, how, room):
        self.agreed = False
        known = self.in_hand[worker] + [attempt for attempt, _, _ in self.outbox[worker]]
        keys = {self.claims[attempt].key for attempt in known}
        driver = self.drivers[worker]
        strays = presence.find_strays(driver.session, driver.id, keys, judge_others=True)
        lost = [
            attempt
            for attempt, claim in self.claims.items()
            if self.owners[attempt] == owner and claim.key not in keys
            if (attempt.branch.status == "running" and attempt.branch.attempt is attempt)
            or attempt in attempt.branch.stage.stopping
        ]
        assert {(key, outcome.index) for key, outcomes in strays.items() for outcome in outcomes} == {
            (self.claims[attempt].key, attempt.branch.index) for attempt in lost
        }
        self.tick(worker, room, strays, [(attempt, how) for attempt in lost])

    def tick(self, worker, room, strays=(), lost=()):
        self.agreed = False
        driver, outbox, self.outbox[worker] = self.drivers[worker], self.outbox[worker], []
        reports, now = defaultdict(list, strays), monotonic_us() - len(outbox)
        for moment, (attempt, how, payload) in enumerate(outbox, now):
            reports[self.claims[attempt].key].append(Outcome(attempt.branch.index, ENDS[how], payload, moment, moment))
        endings = [*lost, *((attempt, how) for attempt, how, _ in outbox)]
        for _ in range(20):
            tick = driver.tick(reports, slots=room)
            assert not tick.unrecorded and tick.contended is None
            self.model.tick(endings)
            deliveries = [claim for claim in tick.leases if claim.assignment.plan.kind.name == "signal"]
            for claim in tick.leases:
                if claim.assignment.plan.kind.name != "signal":
                    self.take(worker, claim)
            if not tick.again and not deliveries:
                break
            reports, endings = handlers.reports_for(deliveries), []
        else:
            raise AssertionError("The engine asks for tick after tick.")
        assert tick.wake_in_us is None or tick.wake_in_us > 0, "the worker would spin"
        assert room < AMPLE or not self.model.overdue()
        self.compare()

    def take(self, worker, claim):
        run = self.runs[claim.assignment.workflow_id]
        name = stage_name(claim.assignment.plan.kind.name, claim.assignment.name)
        stage = run.cleanups[-1] if name == "cleanup" else run.stage
        assert stage.name == name
        state = {codec.decode(key): text for key, text in claim.assignment.state.items()}
        assert state.keys() == run.state.keys()
        assert all(codec.decode(state[key]) == run.state[key] for key in state.keys() - {"found"})
        for index, item, number in sorted(claim.branches):
            branch = stage.branches[index]
            attempt = self.model.start(branch)
            assert (codec.decode(item), number) == (branch.item, branch.failures + 1)
            assert claim.isolated == (branch.setbacks["losses"] >= 2)
            self.claims[attempt], self.owners[attempt] = claim, worker
            self.in_hand[worker].append(attempt)

    def compare(self):
        snapshot = check_invariants()
        assert len(snapshot) == len(self.model.runs)
        outputs = dict(Job.objects.filter(status="succeeded").values_list("id", "stored_output"))
        for stored in snapshot:
            run = self.runs[stored.pk]
            assert stored.status == run.status, (run.spec, stored.error)
            steps = defaultdict(list)
            for step in stored.all_steps:
                steps[step.kind if step.kind in ("signal", "on_failure") else "main"].append(step)
            assert Counter(step.name for step in steps["signal"]) == run.signals
            for step, stage in zip(steps["main"] + steps["on_failure"], run.stages + run.cleanups, strict=True):
                compare_step(step, stage, outputs)
            if run.status == "completed" and run.state:
                compare_state(stored.state, run.state)
                run.state = {}
        assert list(Entry.objects.order_by("id").values_list("amount", flat=True)) == self.model.writes
        self.agreed = True


def compare_step(step, stage, outputs):
    assert (stage_name(step.kind, step.name), step.status) == (stage.name, stage.status)
    assert (step.total, step.winner_index) == (len(stage.branches), stage.winner and stage.winner.index)
    counts = [len(stage.having(status)) for status in ("succeeded", "failed", "running")]
    assert [step.succeeded, step.failed, step.running] == counts
    for job, branch in zip(step.all_jobs, stage.branches, strict=False):
        committed = branch.status == "running" and branch.attempt.committed
        assert job.status == ("succeeded" if committed else branch.status)
        assert job.status != "succeeded" or outputs[job.id] == stored_output(branch.attempt)
    assert not any(branch.attempt for branch in stage.branches[len(step.all_jobs) :])


def compare_state(state, expected):
    state, expected = dict(state), dict(expected)
    if stage := expected.pop("found", None):
        found = state.pop("found")
        assert [(entry["index"], entry["item"], entry["output"]) for entry in found["results"]] == [
            (branch.index, branch.item, branch.attempt.serial) for branch in stage.having("succeeded")
        ]
        assert [entry["index"] for entry in found["failures"]] == [branch.index for branch in stage.having("failed")]
        assert (found["winner"] or {}).get("index") == (stage.winner and stage.winner.index)
        assert (found["total"], found["settled"]) == (len(stage.branches), True)
    assert state == expected


@override_settings(QUEUETY={"WORKER_TIMEOUT": HOUR})
def test_the_engine_agrees_with_the_model(driver, signal_log, monkeypatch):
    drivers, account = [driver(), driver()], Account.objects.create()
    monkeypatch.setattr(schedule, "NARROW", 4)
    limits = settings(
        max_examples=int(os.environ.get("QUEUETY_TEST_EXAMPLES", 50)),
        stateful_step_count=30,
        phases=[Phase.generate],  # Shrinking a history takes many minutes.
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    with refusing(Job, "UPDATE", f"NEW.stored_output = '{REFUSED}'"):
        copy_context().run(run_state_machine_as_test, lambda: Machine(drivers, account), settings=limits)

"""Random histories of trees, waits and undos, played on the real engine and judged by `tree_ledger`.

A move is one transaction, so operators and workers also meet orders and answers that are still on their way.

For a long hunt: QUEUETY_TEST_EXAMPLES=2000 pytest tests/engine/test_tree_machine.py --timeout 0
A failure prints its seed. To play only that history: QUEUETY_TEST_SEED=17 QUEUETY_TEST_EXAMPLES=1
"""

import os
import random
from collections import Counter, defaultdict
from contextlib import suppress
from contextvars import copy_context

import pytest
from django.db import connection, transaction
from django.test import override_settings

import django_queuety
from django_queuety import InvalidTransition, codec, context, db
from django_queuety.engine import presence, schedule, start, undo
from django_queuety.engine.messages import End, Outcome
from django_queuety.engine.stamp import stamp
from django_queuety.engine.suspects import Suspects
from django_queuety.job_ids import first_of
from django_queuety.models import Event, InboxEntry, Job, Worker, Workflow
from django_queuety.runner.work import Work
from django_queuety.units import SECOND, monotonic_us
from tests.engine.driver import BROKEN
from tests.engine.tree_ledger import LIVE, WAITS, Attempt, Branch, Ledger, Sent
from tests.engine.tree_specs import HOUR, ITEMS, define, draw_flow
from tests.support.invariants import UNDOS, check_invariants

HISTORIES = 40
MOVES = 100
UNFINISHED = ("running", "failed")
AMPLE = 1000
ENDS = {
    "succeeded": End.SUCCEEDED,
    "jumped": End.SUCCEEDED,  # Back to the first step.
    "failed": End.FAILED,
    "timed out": End.FAILED,  # The handler returned all the same.
    "fatal": End.FATAL,
    "stopped": End.RETURNED,
    "unstarted": End.RETURNED,
}


class Machine:
    def __init__(self, drivers, seed):
        with transaction.atomic(), connection.cursor() as cursor:
            for table in (Workflow, InboxEntry, Event):
                cursor.execute(f"DELETE FROM {table._meta.db_table}")
        self.drivers, self.chance, self.ledger = drivers, random.Random(seed), Ledger()
        self.history = []
        self.claims = {}  # By attempt: its lease, and its index there.
        self.in_hand = {driver: [] for driver in drivers}  # Attempts that each worker thinks it runs, rightly or not.
        self.outbox = {driver: [] for driver in drivers}
        self.seconds = self.serial = 0
        for driver in drivers:
            driver.beat()
            driver.engine.suspects = Suspects()

    def play(self):
        chance = self.chance
        # Each history has a temper of its own: a mix of everything seldom gets deep into a tree.
        rare = [self.lose_worker, self.lose_the_answer_to_a_commit, self.pause, self.cancel]
        moves = {move: chance.choice([0, 0.3, 1]) for move in rare}
        moves |= {move: chance.choice([0.5, 3]) for move in (self.wait, self.send, self.answer, self.rest)}
        moves |= {self.work: 12, self.resume: 2, self.retry: 4, self.change_mind: 2, self.pause_twice: 0.3}
        self.hows = ["succeeded"] * chance.choice([3, 8, 20]) + ["fatal"] * 4 + list(ENDS)
        for _ in range(chance.choice([1, 1, 1, 2])):
            self.dispatch()
        for _ in range(MOVES):
            self.pass_time()
            [move] = chance.choices(list(moves), list(moves.values()))
            move()
            if not any(run.status in (*LIVE, "failed") or run.undo_status in UNFINISHED for run in self.runs()):
                break
        self.finish()

    def runs(self, *statuses):
        return [run for run in self.ledger.runs.values() if not statuses or run.status in statuses]

    def roots(self, *statuses):
        return [run for run in self.runs(*statuses) if run.parent_id is None]

    def waits(self):
        """The steps at which live runs wait."""
        steps = [run.all_steps[run.current_number] for run in self.runs(*LIVE)]
        return [step for step in steps if step.kind in WAITS]

    def some(self, choices):
        """One of them in a list, or none if there is none."""
        return self.chance.sample(choices, min(1, len(choices)))

    def dispatch(self):
        flow = draw_flow(self.chance, f"tree{len(self.roots())}", self.chance.choice([0, 1, 1, 2, 2, 2, 3, 3]))
        self.history.extend(map(repr, flow.family()))
        self.ledger.flows |= {one.name: one for one in flow.family()}
        define(flow).dispatch(ITEMS)
        self.look("dispatch")

    def work(self):
        driver = self.chance.choice(self.drivers)
        self.end_some(driver)
        self.tick(driver, self.chance.choice([AMPLE, AMPLE, 1, 2, 0]))

    def rest(self):
        """Let every order and answer arrive."""
        for _ in range(50):
            tick = self.tick(self.chance.choice(self.drivers), 0)
            if not tick.again and tick.wake_in_us != 0:
                return self.ledger.check_at_rest()
        raise AssertionError("The engine asks for tick after tick.")

    def lose_worker(self):
        """One that comes back still has its attempts, and reports them late."""
        lost, other = self.chance.sample(self.drivers, 2)
        self.end_some(lost)
        self.history.append(f"worker {lost.id} is taken for dead")
        Worker.objects.filter(pk=lost.id).update(expires_us=0)
        for attempt in self.in_hand[lost] + self.outbox[lost]:
            attempt.is_written_off = True
        self.reclaim(other)
        lost.beat()
        if self.chance.random() < 0.5:
            self.in_hand[lost], self.outbox[lost], lost.engine.suspects = [], [], Suspects()

    def lose_the_answer_to_a_commit(self):
        """The worker sends the same results again, and does not know what it claimed."""
        driver = self.chance.choice(self.drivers)
        self.end_some(driver)
        known, outbox = len(self.in_hand[driver]), list(self.outbox[driver])
        self.tick(driver, AMPLE)
        self.history.append(f"worker {driver.id} never hears of that commit")
        for attempt in self.in_hand[driver][known:]:
            attempt.how = "unstarted"
        self.in_hand[driver], self.outbox[driver] = self.in_hand[driver][:known], outbox
        self.reclaim(driver)

    def wait(self):
        self.ledger.now += self.chance.choice([1, 2])
        self.history.append(f"it is hour {self.ledger.now}")

    def pause(self, runs=None):
        for run in runs or self.some(self.runs("running")):
            self.ledger.paused.add(run.pk)
            self.press("pause", run)

    def resume(self, runs=None):
        for run in runs or self.some(self.runs("paused")):
            if run.pk in self.ledger.paused:
                self.ledger.paused.remove(run.pk)
                self.press("resume", run)
            else:
                self.be_refused("resume", run)

    def cancel(self, runs=None):
        for run in runs or self.some(self.runs(*LIVE, "failed")):
            self.ledger.cancelled.add(run.pk)
            self.press("cancel", run)

    def retry(self, runs=None):
        for run in runs or self.some([run for run in self.runs() if run.status == "failed" or has_failed_undo(run)]):
            goes_on = self.is_retried_forwards(run)
            self.ledger.retries[run.pk] += goes_on
            (self.press if goes_on or has_failed_undo(run) else self.be_refused)("retry", run)

    def change_mind(self):
        """A retry, and then something else before any worker has seen it."""
        for run in self.some([run for run in self.roots() if self.is_retried_forwards(run)]):
            self.retry([run])
            self.chance.choice([self.pause, self.cancel])([run])

    def pause_twice(self):
        """A child's own pause must outlast its parent's."""
        for child in self.some([run for run in self.runs("running") if run.parent_id]):
            if child.parent_run.status == "running":
                self.pause([child])
                self.pause([child.parent_run])
                self.resume([child.parent_run])

    def send(self):
        """Often early, and sometimes twice."""
        runs = [run for run in self.runs(*LIVE, "failed") if not run.is_undone]
        stages = [(run, stage) for run in runs for stage in self.ledger.flows[run.name].stages if stage.event]
        for run, stage in self.some(stages) * self.chance.choice([1, 1, 2]):
            self.send_to(run.pk, stage.event)

    def send_to(self, run_id, event):
        self.serial += 1
        self.ledger.unread[run_id, event].append(Sent(self.serial, self.ledger.now))
        assert django_queuety.send_event(run_id, event, self.serial, idempotency_key=self.serial)
        assert not django_queuety.send_event(run_id, event, -1, idempotency_key=self.serial)
        self.history.append(f"send {event} {self.serial} to run {run_id}")

    def answer(self):
        for step in self.some([step for step in self.waits() if step.kind != "event"]):
            self.answer_to(step, approves=self.chance.random() < 0.7)

    def answer_to(self, step, *, approves):
        ledger, run = self.ledger, self.ledger.runs[step.workflow_id]
        verb = "wake" if step.kind == "sleep" else "approve" if approves else "reject"
        if step.kind == "approval" and ledger.is_overdue(step):
            return self.be_refused(verb, run)
        # A wait that has not begun, because its run is held, cannot be ended.
        with suppress(*[InvalidTransition] * (not step.may_start and not step.running)):
            getattr(django_queuety, f"{verb}_workflow")(run.pk)
            ledger.answers[step.pk] = None if verb == "wake" else approves
            if verb == "reject" and not ledger.stage_of(step).escape:
                ledger.cancelled.add(run.pk)
        return self.look(f"{verb} run {run.pk}")

    def press(self, verb, run):
        getattr(django_queuety, f"{verb}_workflow")(run.pk)
        self.look(f"{verb} run {run.pk}")

    def be_refused(self, verb, run):
        with pytest.raises(InvalidTransition):
            getattr(django_queuety, f"{verb}_workflow")(run.pk)

    def finish(self):
        """Whatever came before, one retry of the root completes a tree once handlers succeed and people answer."""
        self.history.append("from here on, all goes well")
        self.calm_down()
        while roots := [run for run in self.roots("failed") if not self.ledger.is_doomed(run)]:
            # A retry reaches failed runs. One that is only held may have a failure ahead of it still.
            held = [run.all_steps[run.current_number] for run in self.runs("paused")]
            may_fail = any(step.failed or (step.kind in WAITS and self.ledger.is_overdue(step)) for step in held)
            self.retry(roots)
            self.calm_down()
            again = [run for run in self.roots("failed") if not self.ledger.is_doomed(run)]
            assert may_fail or not again, f"one retry did not complete {again[0]}"
        self.ledger.check_at_end()
        for child in Workflow.objects.filter(parent_job_id__in=self.ledger.results):
            assert self.ledger.results[child.parent_job_id].get("serial") == child.state.get("serial")

    def calm_down(self):
        for _ in range(200):
            self.pass_time()
            before = len(self.history)
            for run_id in sorted(self.ledger.paused):
                self.resume([self.ledger.runs[run_id]] if run_id in self.ledger.paused else [])
            for run in [run for run in self.runs() if has_failed_undo(run) and not self.is_retried_forwards(run)]:
                self.retry([run])
            for step in self.waits():
                self.end_wait(step)
            is_busy = len(self.history) > before
            for driver in self.drivers:
                while self.in_hand[driver]:
                    self.end(driver, self.in_hand[driver].pop(), "succeeded")
            for driver in [driver for driver in self.drivers if self.outbox[driver]] or self.drivers[:1]:
                tick = self.tick(driver, AMPLE)
                is_busy |= bool(tick.views) or tick.again
            if not is_busy:
                return self.ledger.check_at_rest()
        raise AssertionError("It never comes to rest.")

    def is_retried_forwards(self, run):
        return run.status == "failed" and run.parent_id is None and not self.ledger.is_doomed(run)

    def end_wait(self, step):
        if not step.may_start or self.ledger.is_overdue(step):
            return
        if step.kind != "event":
            self.answer_to(step, approves=True)
        elif not self.ledger.unread[step.workflow_id, (event := self.ledger.stage_of(step).event)]:
            self.send_to(step.workflow_id, event)

    def pass_time(self):
        """A second, which outlasts a backoff."""
        self.seconds += 1
        context.skipped_us.set((self.ledger.now * HOUR + self.seconds) * SECOND)
        for driver in self.drivers:
            driver.session.skew_us = context.skipped_us.get()

    def end_some(self, driver):
        for attempt in [attempt for attempt in self.in_hand[driver] if self.chance.random() < 0.6]:
            self.in_hand[driver].remove(attempt)
            self.end(driver, attempt, self.chance.choice(self.hows))

    def end(self, driver, attempt, how):
        lease, index = self.claims[attempt]
        plan = lease.assignment.plan
        if plan.kind.name == "signal" or (how == "jumped" and plan.kind.name != "then"):
            how = "succeeded"
        attempt.how = how
        if plan.atomic and ENDS[how] == End.SUCCEEDED:
            session = db.borrow()
            with session.transaction():
                output = self.output_of(attempt)
                attempt.committed = stamp(session, lease.key.step_id, index, lease.token, output, plan.needed, {})
                session.flush()
                transaction.set_rollback(not attempt.committed)
            attempt.how = attempt.how if attempt.committed else "stopped"
        self.history.append(f"attempt {attempt.serial}: {attempt.how}")
        self.outbox[driver].append(attempt)

    def output_of(self, attempt):
        lease, _ = self.claims[attempt]
        jump = {"_next_step": "step0"} if attempt.how == "jumped" else {}
        update = codec.join_state(codec.encode_state({"serial": attempt.serial} | jump))
        return {"then": update, "for_each": codec.encode(attempt.serial)}.get(lease.assignment.plan.kind.name, "")

    def outcome_of(self, attempt, index):
        end, output, now = ENDS[attempt.how], self.output_of(attempt), monotonic_us()
        failure = BROKEN._replace(late_output=output if attempt.how == "timed out" else None)
        payload = {End.SUCCEEDED: output, End.RETURNED: None}.get(end, failure)
        return Outcome(index, end, payload, None if attempt.how == "unstarted" else now, now)

    def reclaim(self, driver):
        leases = [self.claims[attempt] for attempt in self.in_hand[driver] + self.outbox[driver]]
        strays = presence.find_strays(driver.session, driver.id, {lease.key for lease, _ in leases}, judge_others=True)
        self.tick(driver, self.chance.choice([AMPLE, 0]), strays)

    def tick(self, driver, room, strays=()):
        reports, ended, self.outbox[driver] = defaultdict(list, strays), self.outbox[driver], []
        for attempt in ended:
            lease, index = self.claims[attempt]
            reports[lease.key].append(self.outcome_of(attempt, index))
            attempt.is_heard |= not attempt.is_written_off
        tick = driver.tick(reports, slots=room)
        assert not tick.unrecorded and tick.contended is None
        if tick.views:  # Otherwise it has locked nothing, and so has changed nothing.
            self.look(f"worker {driver.id} ticks with {room} slots, and reports {[one.serial for one in ended]}")
        for lease in tick.leases:
            for index, item, _ in lease.branches:
                attempt = self.take(lease.assignment, index, item)
                self.claims[attempt] = lease, index
                self.in_hand[driver].append(attempt)
        return tick

    def take(self, job, index, item):
        """`job` is the assignment. An undo is known by the key and the arguments that its handler would get."""
        self.serial += 1
        ledger, kind = self.ledger, job.plan.kind
        self.history.append(f"  attempt {self.serial} is {kind.name} {job.name}[{index}] of run {job.workflow_id}")
        attempt = Attempt(self.serial)
        if kind.name in UNDOS:
            branch = ledger.branches[kind.undoes_key(job, item)]
            if kind.name == "undo":
                _, output = Work(job).arguments(index, item)
                given_item, output = None, output and output["serial"]
            else:
                _, given_item, _, output = Work(job).arguments(index, item)
            ledger.check_undo(branch, first_of(job.step_id) + index, given_item, output)
            branch.undo_attempts.append(attempt)
        elif kind.name in ("then", "for_each"):
            stage = ledger.stage_of(ledger.steps[job.step_id])
            new = Branch(job.workflow_id, job.step_id, job.number, index, codec.decode(item), stage)
            branch = ledger.branches.setdefault(job.key_of(job.number, index), new)
            ledger.check_start(branch)
            branch.attempts.append(attempt)
        return attempt

    def look(self, move):
        self.history.append(move)
        runs = check_invariants()
        for run in runs:
            before = self.ledger.runs.get(run.pk)
            if before is None or describe(before) != describe(run):
                self.history.append(f"  {describe(run)}")
        kinds = {step.pk: step.kind for run in runs for step in run.all_steps}
        outputs = Job.objects.filter(status="succeeded").values_list("id", "step_id", "stored_output")
        self.ledger.observe(runs, {pk: read_output(kinds[step_id], text) for pk, step_id, text in outputs})


def read_output(kind, text):
    if kind == "for_each":
        return codec.decode(text)
    return {codec.decode(key): codec.decode(value) for key, value in codec.split_state(text).items()}


def has_failed_undo(run):
    return any(step.kind in UNDOS and step.status == "failed" for step in run.all_steps)


def describe(run):
    step, mail = run.all_steps[run.current_number], [entry.verb for entry in run.mail]
    jobs = [job.status for job in step.all_jobs]
    return f"{run} (of {run.parent_id}) is {run.status} at {step.name} {jobs}, undo {run.undo_status}, mail {mail}"


@override_settings(QUEUETY={"WORKER_TIMEOUT": HOUR})
def test_trees_waits_and_undos_keep_their_promises(driver, monkeypatch):
    drivers, seen = [driver(), driver()], Counter()
    # Small steps then take the paths of wide ones too.
    monkeypatch.setattr(schedule, "NARROW", 3)
    monkeypatch.setattr(undo, "_SLICE", 3)
    monkeypatch.setattr(start, "_FEW_CHILDREN", 2)
    first, count = int(os.environ.get("QUEUETY_TEST_SEED", 0)), int(os.environ.get("QUEUETY_TEST_EXAMPLES", HISTORIES))
    for seed in range(first, first + count):
        machine = Machine(drivers, seed)
        try:
            copy_context().run(machine.play)
        except BaseException:
            print(*machine.history, f"That was seed {seed}.", sep="\n")
            raise
        seen += machine.ledger.seen
    print(dict(seen))
    if count >= HISTORIES:
        cases = ["children replaced", "events taken", "waits that ran out", "waits ended by people"]
        cases += ["failed branches retried", "undos of losers", "undos of late results"]
        assert all(seen[case] for case in cases), "the histories have missed a case"

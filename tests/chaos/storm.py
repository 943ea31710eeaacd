"""Dispatching and operating runs while the tormentors work, then waiting for the last to end."""

import contextlib
import random
import threading
import time
from collections import Counter, defaultdict

from django.db import InterfaceError, OperationalError, connection
from django.db.models import Q

import django_queuety
from django_queuety.models import InboxEntry, Step, Workflow
from django_queuety.vocabulary import LIVE
from tests.app.models import Account
from tests.chaos import flows, trees
from tests.chaos.faults import DatabaseTormentor, WorkerTormentor

KINDS = flows.KINDS | trees.KINDS

_MOST_LIVE = 300  # Not counting children.
_LEAST_SECONDS = 15  # Few runs are spread over this long, so that every fault meets some.
_REPORT_SECONDS = 15
_RETRYABLE = Q(status="failed", parent=None, undo_number=None) | Q(undo_status="failed")


class Storm:
    def __init__(self, runs, seed, workers, patience, server, folder):
        self.runs, self.seed, self.patience = runs, seed, patience
        self.dispatched = {}  # By id: the kind's name and the items.
        self.cancelled = set()  # Runs that may have been: an answer can be lost.
        self.sent = defaultdict(list)  # By run: when each of its events was known to be stored.
        self.pressed = Counter()
        self._spared = set()  # The first run of each kind, so that even a short storm judges every kind.
        self._random = random.Random(seed)
        self._calm = threading.Event()
        self.workers = [WorkerTormentor(seed, self._calm, number, folder) for number in range(workers)]
        self.tormentors = self.workers + ([DatabaseTormentor(seed, self._calm, server)] if server else [])

    @property
    def thaws(self):
        return [moment for worker in self.workers for moment in worker.thaws]

    def blow(self):
        try:
            Account.objects.bulk_create(Account(pk=number + 1) for number in range(flows.ACCOUNTS))
            for worker in self.workers:
                worker.wait_ready()
            for tormentor in self.tormentors:
                tormentor.start()
            self._persist(self._dispatch_more)
            self._calm_down()
            self._persist(self._tidy_up)
            for worker in self.workers:
                worker.check_alive()
        finally:
            self._calm_down()
            for worker in self.workers:
                worker.command.kill()

    def _calm_down(self):
        self._calm.set()
        for tormentor in self.tormentors:
            if tormentor.is_alive():
                tormentor.join()

    def _persist(self, act):
        """Repeat `act`, through outages, until it returns None or has returned the same for too long."""
        began = moved = reported = time.monotonic()
        last, count = None, 0
        while time.monotonic() - moved < self.patience:
            for tormentor in self.tormentors:
                if tormentor.error:
                    raise tormentor.error
            try:
                progress = act(time.monotonic() - began)
            except (OperationalError, InterfaceError):
                connection.close()
                progress = last
            else:
                if progress is None:
                    return
            # On a slow machine an outage can cut every round short, although each has dispatched some runs.
            if (progress, len(self.dispatched)) != (last, count):
                last, count, moved = progress, len(self.dispatched), time.monotonic()
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                print(f"{len(self.dispatched):,} of {self.runs:,} runs dispatched", flush=True)
            time.sleep(0.1)

    def _dispatch_more(self, elapsed):
        live = list(Workflow.objects.filter(status="running").values_list("pk", flat=True))
        room = _MOST_LIVE - len(self.dispatched.keys() & live)
        due = min(self.runs, round(self.runs * elapsed / _LEAST_SECONDS), len(self.dispatched) + room)
        for number in range(len(self.dispatched), due):
            live.append(self._dispatch(number))
        self._revive()
        self._answer_waits()
        if live:
            self._press("pause", self._random.choice(live))
        if live and self._random.random() < 0.4 and (victim := self._random.choice(live)) not in self._spared:
            self.cancelled.add(victim)
            self._press("cancel", victim)
        if len(self.dispatched) == self.runs and all(each.struck.total() >= each.least for each in self.tormentors):
            return None
        return len(self.dispatched)

    def _dispatch(self, number):
        """The same run for the same number, so that it can be sent again when the answer was lost."""
        chance = random.Random(f"{self.seed} run {number}")
        names = [name for name, kind in KINDS.items() if kind.weight]
        [name] = chance.choices(names, [KINDS[name].weight for name in names])
        name = names[number] if number < len(names) else name
        kind = KINDS[name]
        items = [chance.randrange(10_000) for _ in range(chance.randint(*kind.widths))]
        state = {"items": items, "dispatched": time.time()}
        run = kind.flow.dispatch(state, idempotency_key=number, delay=chance.choice([None] * 9 + [0.3]))
        self.dispatched[run.pk] = name, items
        if number < len(names):
            self._spared.add(run.pk)
        return run.pk

    def _revive(self):
        for run_id in Workflow.objects.filter(_RETRYABLE).values_list("pk", flat=True):
            Account.objects.get_or_create(pk=flows.mended(run_id))
            self._press("retry", run_id)
        for run_id in Workflow.objects.filter(status="paused").exclude(hold="parent").values_list("pk", flat=True):
            self._press("resume", run_id)

    def _answer_waits(self):
        """At random moments, so that some answers come early and some race a timeout."""
        waits = Step.every.filter(workflow__status="running", kind__in=["event", "approval"], status="running")
        for run_id, kind in waits.values_list("workflow_id", "kind"):
            if self._random.random() < 0.6:
                continue
            if kind == "event":
                for _ in range(self._random.randint(1, 2)):
                    self._send(run_id)
            elif self._random.random() < 0.6 or run_id in self._spared:
                self._press("approve", run_id, by="storm")
            else:
                self.cancelled.add(run_id)
                self._press("reject", run_id)

    def _send(self, run_id):
        """When the answer was lost, the same event is sent again."""
        if (number := len(self.sent[run_id])) < trees.EVENTS_EACH:
            with contextlib.suppress(django_queuety.InvalidTransition):
                django_queuety.send_event(run_id, trees.EVENT, number, idempotency_key=number)
                self.sent[run_id].append(time.time())
                self.pressed["send"] += 1

    def _press(self, verb, run_id, **details):
        with contextlib.suppress(django_queuety.InvalidTransition):
            getattr(django_queuety, f"{verb}_workflow")(run_id, **details)
            self.pressed[verb] += 1

    def _tidy_up(self, elapsed):
        self._revive()
        self._answer_waits()
        # In this order, because reading an entry can start a step, and ending a step can fail a run.
        mail = InboxEntry.objects.count()
        steps = list(Step.every.filter(status="running").values_list("pk", "succeeded"))
        runs = Workflow.objects.filter(Q(status__in=LIVE) | Q(undo_status="running") | _RETRYABLE).count()
        return (mail, steps, runs) if mail or steps or runs or InboxEntry.objects.exists() else None

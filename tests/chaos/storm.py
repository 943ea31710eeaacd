"""Dispatching and operating runs while the tormentors work, then waiting for the last to end."""

import contextlib
import random
import threading
import time
from collections import Counter

from django.db import InterfaceError, OperationalError, connection

import django_queuety
from django_queuety.models import Step, Workflow
from django_queuety.vocabulary import LIVE
from tests.app.models import Account
from tests.chaos import flows
from tests.chaos.faults import DatabaseTormentor, WorkerTormentor

_MOST_LIVE = 300
_LEAST_SECONDS = 15  # Few runs are spread over this long, so that every fault meets some.
_REPORT_SECONDS = 15


class Storm:
    def __init__(self, runs, seed, workers, patience, server, folder):
        self.runs, self.seed, self.patience = runs, seed, patience
        self.dispatched = {}  # By id: the kind's name and the items.
        self.cancelled = set()  # Runs that may have been: an answer can be lost.
        self.pressed = Counter()
        self._random = random.Random(seed)
        self._calm = threading.Event()
        self.workers = [WorkerTormentor(seed, self._calm, number, folder) for number in range(workers)]
        self.tormentors = self.workers + ([DatabaseTormentor(seed, self._calm, server)] if server else [])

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
        last = None
        while time.monotonic() - moved < self.patience:
            for tormentor in self.tormentors:
                if tormentor.error:
                    raise tormentor.error
            try:
                progress = act(time.monotonic() - began)
            except (OperationalError, InterfaceError):
                connection.close()
            else:
                if progress is None:
                    return
                if progress != last:
                    last, moved = progress, time.monotonic()
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                print(f"{len(self.dispatched):,} of {self.runs:,} runs dispatched", flush=True)
            time.sleep(0.1)

    def _dispatch_more(self, elapsed):
        live = list(Workflow.objects.filter(status="running").values_list("pk", flat=True))
        due = min(self.runs, round(self.runs * elapsed / _LEAST_SECONDS), len(self.dispatched) + _MOST_LIVE - len(live))
        for number in range(len(self.dispatched), due):
            live.append(self._dispatch(number))
        self._revive()
        if live:
            self._press("pause", self._random.choice(live))
        # The first run of each kind is spared, so that even a short storm judges every kind.
        if self._random.random() < 0.2 and (victim := self._random.choice(live or [0])) > len(flows.KINDS):
            self.cancelled.add(victim)
            self._press("cancel", victim)
        if len(self.dispatched) == self.runs and all(each.struck.total() >= each.least for each in self.tormentors):
            return None
        return len(self.dispatched)

    def _dispatch(self, number):
        """The same run for the same number, so that it can be sent again when the answer was lost."""
        chance = random.Random(f"{self.seed} run {number}")
        names = [name for name, kind in flows.KINDS.items() if kind.weight]
        [name] = chance.choices(names, [flows.KINDS[name].weight for name in names])
        name = names[number] if number < len(names) else name
        kind = flows.KINDS[name]
        items = [chance.randrange(10_000) for _ in range(chance.randint(*kind.widths))]
        state = {"items": items, "dispatched": time.time()}
        run = kind.flow.dispatch(state, idempotency_key=number, delay=chance.choice([None] * 9 + [0.3]))
        self.dispatched[run.pk] = name, items
        return run.pk

    def _revive(self):
        for run_id, status in Workflow.objects.filter(status__in=["failed", "paused"]).values_list("pk", "status"):
            if status == "failed":
                Account.objects.get_or_create(pk=flows.mended(run_id))
            self._press("retry" if status == "failed" else "resume", run_id)

    def _press(self, verb, run_id):
        with contextlib.suppress(django_queuety.InvalidTransition):
            getattr(django_queuety, f"{verb}_workflow")(run_id)
            self.pressed[verb] += 1

    def _tidy_up(self, elapsed):
        self._revive()
        runs = Workflow.objects.filter(status__in=[*LIVE, "failed"]).count()
        steps = list(Step.every.filter(status="running").values_list("pk", "succeeded"))
        return (runs, steps) if runs or steps else None

"""A worker's side of the engine with no processes, so that a test decides what is claimed and how it ends."""

from django_queuety import db
from django_queuety.engine import presence
from django_queuety.engine.messages import End, Failure, Outcome
from django_queuety.engine.tick import Engine
from django_queuety.units import monotonic_us
from django_queuety.vocabulary import Pool

BROKEN = Failure("Broken", "It broke.", "here")


def single(state):
    """A handler to name in definitions. Nothing calls it."""


def branch(state, item, index):
    """The same, for `for_each`."""


def reducer(state, for_each):
    """The same, for `reducer_class`."""


def cleanup(state, error):
    """The same, for `on_failure`."""


def reports_for(claims, end=End.SUCCEEDED, payload=None):
    """The same outcome, as of now, for every branch of the claims."""
    now, reports = monotonic_us(), {}
    for claim in claims:
        nothing = "null" if claim.assignment.plan.kind.name == "for_each" else ""
        given = payload or (nothing if end == End.SUCCEEDED else BROKEN)
        reports[claim.key] = [Outcome(index, end, given, now, now) for index, _, _ in claim.branches]
    return reports


def reports_for_one(lease, index, payload, end=End.SUCCEEDED):
    now = monotonic_us()
    return {lease.key: [Outcome(index, end, payload, now, now)]}


class Driver:
    """It is its engine's `Demand`: it takes `slots` branches at each tick, in order of right."""

    def __init__(self, worker, *, queues=(), most_steps=256):
        self.id, self.queues, self.most_steps, self.slots = worker, queues, most_steps, 0
        self.session = db.open_session()
        self.engine = Engine(self.session, worker, self)

    def shunned(self):
        return ()

    def step_limits(self):
        return {pool.value: self.most_steps for pool in Pool} if self.slots else {}

    def allot(self, offers):
        counts = []
        for _, available in offers:
            counts.append(min(available, self.slots - sum(counts)))
        return counts

    def tick(self, reports=None, *, slots=0, wait_for=None):
        self.slots = slots
        return self.engine.tick(reports or {}, wait_for)

    def settle(self, reports=None, *, slots=0):
        """Tick for as long as the engine asks to. Returns the last tick, with the leases of them all."""
        leases = []
        for _ in range(1000):
            tick = self.tick(reports, slots=slots - sum(len(lease.branches) for lease in leases))
            leases += tick.leases
            if not tick.again:
                tick.leases = leases
                return tick
            reports = tick.unrecorded
        raise AssertionError("The engine asks for tick after tick.")

    def beat(self):
        presence.beat(self.session, presence.Identity(self.id, "test", 0, (), 1, 1, 1), presence.Condition())

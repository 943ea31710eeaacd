"""Handlers and shorthands for the behaviour tests."""

import datetime
import decimal
import uuid
from itertools import pairwise

from django_queuety import PermanentError, RetryAfter, context, current_job, workflow
from django_queuety.models import Attempt
from django_queuety.testing import drain
from django_queuety.units import SECOND
from tests.support import wait_until

CALLS = []
UNUSUAL_VALUES = [
    None,
    False,
    "",
    'quote " slash \\ line\nfeed\r nul \0 😀 \ud800',
    2**80,
    -1.5e300,
    decimal.Decimal("1.10"),
    uuid.UUID(int=7),
    datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC),
    b"\0\xff",
    {1: "int", None: "none", "$": "dollar"},
    {"$": "aggregate", "v": 1},
    {"_next_step": "nowhere"},
    [[], {}, {"a", "b"}],
]


def nothing(state):
    return None


def echo(state, item, index):
    return item


async def echo_async(state, item, index):
    return item


def scripted(state, item, index):
    """`item` has a letter for each call, and the last repeats: succeed, error, permanent error, or wait."""
    letter = item[min(sum(called == index for called, _ in CALLS), len(item) - 1)]
    CALLS.append((index, current_job.attempt))
    if letter != "s":
        raise {"e": ValueError(f"error {index}"), "p": PermanentError(f"permanent {index}"), "w": RetryAfter(60)}[
            letter
        ]
    return index


async def scripted_async(state, item, index):
    return scripted(state, item, index)


def fan_out(branch=scripted, **options):
    return workflow("test").for_each("items", branch, "out", name="fan", **options)


def finished(run):
    drain()
    run.refresh_from_db()
    return run


def timed_out(run):
    """Drain until the run has ended. `drain` brings no timeout of a wait nearer, so this one must be short."""
    wait_until(lambda: not finished(run).is_live)
    return run


def run_items(items, branch=scripted, **options):
    CALLS.clear()
    return finished(fan_out(branch, **options).dispatch({"items": items}))


def counts(run):
    aggregate = run.state["out"]
    return run.status, aggregate["succeeded"], aggregate["failed"]


def outputs(aggregate):
    return [entry["output"] for entry in aggregate["results"]]


def statuses(run):
    return [job.status for job in run.steps.get(name="fan").jobs.all()]


def errors(run):
    """The type of each failed attempt, oldest first."""
    return [attempt.error_type for attempt in Attempt.objects.filter(step__workflow=run)]


def skipped():
    """Inside a handler: the seconds that `drain` has not waited. Real time has covered the rest of each wait."""
    return context.skipped_us.get() / SECOND


def delays(run):
    """Seconds from the end of each failed attempt to the start of the next, on the engine's clock."""
    attempts = list(Attempt.objects.filter(step__workflow=run))
    return [(after.started_us - before.finished_us) / SECOND for before, after in pairwise(attempts)]

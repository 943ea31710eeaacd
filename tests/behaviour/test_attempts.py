"""Where options come from, and when a job gets another attempt."""

import asyncio
import copy
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy
import pytest
from django.db.models import F
from freezegun import freeze_time

from django_queuety import QueuetyError, RetryAfter, current_job, retry_workflow, workflow
from django_queuety.definition import backoff
from django_queuety.models import Job, Step
from django_queuety.testing import drain
from tests.behaviour.common import (
    counts,
    delays,
    echo,
    errors,
    fan_out,
    finished,
    nothing,
    run_items,
    scripted,
    skipped,
)
from tests.support import wait_until

pytestmark = pytest.mark.django_db


@pytest.fixture
def configured(handler):
    @handler
    class Configured:
        given = {}

        def config(self):
            return self.given

        def handle_item(self, state, item, index):
            return scripted(state, item, index)

    return Configured


@pytest.mark.parametrize(
    ("on_workflow", "in_config", "on_step", "attempts"),
    [(None, None, None, 3), (2, None, None, 2), (2, 4, None, 4), (2, 4, 1, 1), (2, None, 5, 5)],
)
def test_the_nearest_option_wins(configured, on_workflow, in_config, on_step, attempts):
    outer, configured.given, inner = ({"max_attempts": n} if n else {} for n in (on_workflow, in_config, on_step))
    run = finished(workflow("w", **outer).for_each("items", configured, **inner).dispatch({"items": ["e"]}))
    assert (run.status, errors(run)) == ("failed", ["ValueError"] * attempts)


def test_config_is_read_at_dispatch_and_again_at_retry(configured):
    flow = fan_out(configured)
    configured.given = {"max_attempts": 1}
    first = flow.dispatch({"items": ["e"]})
    configured.given = {"max_attempts": 2, "queue": "mended"}
    second = flow.dispatch({"items": ["e"]})
    assert (len(errors(finished(first))), len(errors(second))) == (1, 2)
    assert len(errors(finished(retry_workflow(first)))) == 3
    assert first.steps.get().queue == "mended"


def test_a_reducer_takes_only_queue_and_priority_from_its_step(handler):
    @handler
    def reducer(state, for_each):
        raise ValueError

    run = run_items([1], echo, reducer_class=reducer, queue="q", priority=7, max_attempts=1, retry_on=KeyError)
    step = Step.every.get(kind="reducer")
    assert (step.queue, step.priority, len(errors(run))) == ("q", 7, 3)


def test_a_workflows_options_apply_only_to_the_steps_that_they_fit():
    flow = workflow("w", batch_size=2, max_failures=1, fail_fast=False).then(nothing).parallel([nothing])
    run = finished(flow.for_each("items", echo, "out", mode="first_success").dispatch({"items": [1, 2, 3]}))
    assert run.state["out"]["winner"]["output"] == [1, 2]


@pytest.mark.parametrize(
    ("options", "expected", "jitter"),
    [
        ({}, [5, 10, 20], 1.1),
        ({"backoff": "fixed", "backoff_base": 100}, [100, 100, 100], 1.1),
        ({"backoff": "linear", "backoff_base": timedelta(minutes=1)}, [60, 120, 180], 1.1),
        ({"backoff_base": 2000}, [2000, 3600, 3600], 1.1),
        ({"backoff": [30, timedelta(hours=2)]}, [30, 7200, 7200], 1),
    ],
)
def test_backoff(options, expected, jitter):
    waited = delays(run_items(["e"], max_attempts=4, **options))
    for found, wanted in zip(waited, expected, strict=True):
        assert wanted - 0.01 <= found <= wanted * jitter + 3


@pytest.mark.parametrize("place", ["workflow", "config"])
def test_a_list_of_delays_works_in_every_place(configured, place):
    option = {"backoff": [100, 700]}
    outer, configured.given = (option, {}) if place == "workflow" else ({}, option)
    run = finished(workflow("w", **outer).for_each("items", configured).dispatch({"items": ["e"]}))
    assert delays(run) == pytest.approx([100, 700], abs=3)


def test_jitter_stays_within_a_tenth_and_the_delay_within_an_hour():
    found = {backoff.delay("exponential", 5, 2) for _ in range(200)}
    assert len(found) > 1 and min(found) >= 10 and max(found) <= 11
    assert {backoff.delay(strategy, 3600, 2000) for strategy in backoff.STRATEGIES} == {3600}


def test_a_permanent_error_gets_no_second_attempt(calls):
    run = run_items(["eps"], max_attempts=9, retry_on=Exception)
    assert (counts(run), errors(run)) == (("failed", 0, 1), ["ValueError", "PermanentError"])


@pytest.mark.parametrize(
    ("retry_on", "attempts"), [(ValueError, 3), ((KeyError, Exception), 3), ([KeyError], 1), (UnicodeError, 1), ([], 1)]
)
def test_retry_on(retry_on, attempts):
    assert errors(run_items(["e"], retry_on=retry_on)) == ["ValueError"] * attempts


def test_retry_after_costs_no_attempt_whatever_retry_on_says(calls):
    assert counts(run_items(["wwws"], max_attempts=1, retry_on=KeyError)) == ("completed", 1, 0)
    assert calls == [(0, 1)] * 4


def test_retry_after_is_free_a_thousand_times(calls):
    run = fan_out(max_attempts=2).dispatch({"items": ["w"]})
    with pytest.raises(QueuetyError):
        drain(max_repeats=4)
    Job.objects.update(deferrals=F("deferrals") + 990)  # In place of as many more rounds.
    assert (finished(run).status, len(calls) + 990, errors(run)) == ("failed", 1002, ["RetryAfter"] * 2)
    assert "first 1,000 RetryAfter are free" in run.error and "Ask for longer delays" in run.error


NOON = datetime(2030, 1, 4, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(given, 90) for given in (90, Decimal(90), numpy.int64(90), timedelta(seconds=90))],
        *[(header, 90) for header in ("90", " 90\r\n", b"90", "90.0", "30, 90")],
        ("Fri, 04 Jan 2030 12:01:30 GMT", 90),
        ("Friday, 04-Jan-30 12:01:30 GMT", 90),
        ("Fri Jan  4 12:01:30 2030", 90),
        (NOON + timedelta(seconds=90), 90),
        (datetime(2030, 1, 4, 21, 1, 30), 90),
        *[(past, 0) for past in (-1, "-1", "0", NOON - timedelta(days=1), "Thu, 01 Jan 1970 00:00:00 GMT")],
        *[(absent, None) for absent in (None, "", "  ")],
    ],
)
def test_retry_after_takes_a_duration_a_moment_or_a_header(settings, given, seconds):
    settings.TIME_ZONE = "Asia/Tokyo"
    with freeze_time(NOON):
        assert RetryAfter(given).seconds == copy.copy(RetryAfter(given)).seconds == seconds


@pytest.mark.parametrize("given", ["soon", "nan", "1,5", "9" * 400, 10**400, float("nan"), True, [1], NOON.date()])
def test_retry_after_refuses_what_is_no_time(given):
    with pytest.raises(ValueError, match="RetryAfter's delay must be seconds"):
        RetryAfter(given)


def test_retry_after_with_no_header_waits_for_the_backoff(handler):
    waits = []

    @handler
    def throttled(state, item, index):
        waits.append(skipped())
        if len(waits) == 1:
            raise RetryAfter({}.get("Retry-After"))

    assert run_items([0], throttled, max_attempts=1, backoff=[700]).status == "completed"
    assert waits == pytest.approx([0, 700], abs=3)


@pytest.mark.parametrize("error", [SystemExit(1), asyncio.CancelledError(), StopIteration(), GeneratorExit()])
def test_any_exception_is_a_failed_attempt(handler, error):
    @handler
    def plain(state, item, index):
        raise error

    @handler
    async def coroutine(state, item, index):
        raise error

    for branch in (plain, coroutine):
        run = run_items([0], branch, max_attempts=2)
        assert (run.status, len(errors(run))) == ("failed", 2)


def test_a_timeout_is_a_failed_attempt_whatever_retry_on_says(handler):
    @handler
    async def sleeps(state, item, index):
        await asyncio.sleep(3600)

    @handler
    def watches(state, item, index):
        return wait_until(lambda: current_job.cancelled)

    for branch in (sleeps, watches):
        run = run_items([0], branch, timeout=timedelta(milliseconds=20), max_attempts=2, retry_on=KeyError)
        assert (counts(run), errors(run)) == (("failed", 0, 1), ["JobTimeout"] * 2)


def test_higher_priority_runs_first_and_a_delay_waits(handler):
    order = []

    @handler
    def note(state):
        order.append((state["name"], round(skipped(), -2)))

    workflow("w", priority=100).then(note).dispatch({"name": "delayed"}, delay=timedelta(hours=1))
    for priority in (0, -100, 100):
        workflow("w", priority=priority, queue=f"q{priority}").then(note).dispatch({"name": priority})
    assert drain() == 4
    assert order == [(100, 0), (0, 0), (-100, 0), ("delayed", 3600)]


def test_a_handler_that_cannot_be_imported_waits_then_fails_and_can_be_retried(handler, monkeypatch, settings):
    settings.QUEUETY = {"IMPORT_GRACE": 5}

    @handler
    def renamed(state):
        return {"attempt": current_job.attempt}

    run = workflow("w").then(renamed).dispatch()
    monkeypatch.delattr(f"{renamed.__module__}.renamed")
    other = workflow("w").then(nothing).dispatch()
    assert "Cannot import the handler tests.behaviour.common.renamed" in finished(run).error
    assert run.steps.get().finished_us - run.steps.get().started_us >= 5_000_000
    assert finished(other).status == "completed"
    handler(renamed)
    assert finished(retry_workflow(run)).state == {"attempt": 1}

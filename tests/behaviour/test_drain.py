"""`testing.drain()`, under each kind of test case."""

import asyncio
from contextlib import suppress
from unittest import mock

import pytest
from asgiref.sync import sync_to_async
from django.db import IntegrityError, connection, transaction
from django.test import TestCase, TransactionTestCase
from django.utils import timezone, translation

from django_queuety import QueuetyError, current_job, retry_workflow, signals, workflow
from django_queuety.models import Workflow
from django_queuety.testing import drain
from tests.app.models import Account
from tests.behaviour.common import counts, echo, echo_async, errors, fan_out, finished, nothing, outputs, run_items


def create(name):
    return Account.objects.create(name=name)


def create_in_bulk():
    Account.objects.bulk_create([Account(name="bulk"), Account(name=None)], batch_size=1)


def create_in_a_block():
    with transaction.atomic():
        create("undone")
        create(None)


def raw_mistake():
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO app_account (balance) VALUES (0)")


MISTAKES = [lambda: create(None), create_in_bulk, lambda: create(None), create_in_a_block, raw_mistake]


def make_a_mistake(state, item, index):
    create("before")
    MISTAKES[index]()


def survive_every_mistake(state):
    for mistake in MISTAKES:
        with suppress(IntegrityError):
            mistake()
    create("after")


def use_on_commit(state):
    transaction.on_commit(lambda: create("committed"))
    with suppress(KeyError), transaction.atomic():
        transaction.on_commit(lambda: create("rolled back"))
        raise KeyError


async def use_the_orm(state, item, index):
    with suppress(IntegrityError):
        await Account.objects.acreate(name=None)
    return (await Account.objects.aget(pk=item)).name


def surroundings():
    found = [translation.get_language(), timezone.get_current_timezone_name(), getattr(connection, "tenant", None)]
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SELECT coalesce(current_setting('app.tenant', true), ''), current_setting('work_mem')")
            found += cursor.fetchone()
    return found


def change_surroundings(name):
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    connection.tenant = name
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SET work_mem = 4321")
            cursor.execute("SELECT set_config('app.tenant', %s, false)", [name])


def look_and_change(state, item, index):
    seen = surroundings()
    change_surroundings(item)
    return [seen, surroundings()]


async def look_and_change_async(state, item, index):
    seen = await sync_to_async(surroundings)()
    await sync_to_async(change_surroundings)(item)
    await asyncio.sleep(0.01)
    return [seen, await sync_to_async(surroundings)()]


def leave_open(state, item, index):
    if item == "open":
        transaction.atomic().__enter__()
    create(item)


async def leave_open_async(state, item, index):
    await sync_to_async(leave_open)(state, item, index)
    await asyncio.sleep(0.01)


class Scenarios:
    def names(self):
        return list(Account.objects.order_by("pk").values_list("name", flat=True))

    def test_a_database_error_fails_its_job_and_spares_the_test(self):
        run = run_items([0] * len(MISTAKES), make_a_mistake, max_attempts=1, fail_fast=False)
        assert errors(run) == ["IntegrityError"] * len(MISTAKES)
        assert self.names() == ["before"] * len(MISTAKES)

    def test_a_handler_goes_on_after_a_database_error(self):
        assert errors(finished(workflow("w").then(survive_every_mistake).dispatch())) == []
        assert self.names() == ["after"]

    def test_a_handlers_on_commit_callbacks_run(self):
        for atomic in (False, True):
            finished(workflow("w").then(use_on_commit, atomic=atomic).dispatch())
        assert self.names() == ["committed"] * 2

    def test_handlers_and_the_test_do_not_see_each_others_surroundings(self):
        clean = surroundings()
        with translation.override("fr"), timezone.override("Europe/Paris"):
            for handler in (look_and_change, look_and_change_async):
                for name, (before, after) in zip(
                    "abc", outputs(run_items(list("abc"), handler).state["out"]), strict=True
                ):
                    assert before == clean
                    assert after == ["de", "Asia/Tokyo", name, name, "4321kB"][: len(clean)]
            assert surroundings() == ["fr", "Europe/Paris", *clean[2:]]

    def test_a_handler_that_leaves_a_transaction_open_fails(self):
        for handler in (leave_open, leave_open_async):
            run = run_items(["a", "open", "b"], handler, max_attempts=1, fail_fast=False)
            assert errors(run) == ["TransactionManagementError"]
        assert self.names() == ["a", "b"] * 2

    def test_async_handlers_see_the_tests_rows(self):
        assert outputs(run_items([create("a").pk, create("b").pk], use_the_orm).state["out"]) == ["a", "b"]

    def test_it_skips_waits_and_counts_attempts(self):
        run = (
            workflow("w").then(nothing).for_each("items", echo, rate_limit="1/h").dispatch({"items": [1, 2]}, delay=1e6)
        )
        assert (drain(), drain(), run.wait().status) == (3, 0, "completed")

    async def test_in_an_async_test(self):
        account = await Account.objects.acreate(name="a")
        run = await fan_out(use_the_orm).adispatch({"items": [account.pk]})
        await sync_to_async(drain)()
        assert outputs((await run.wait_async()).state["out"]) == ["a"]


class TestUnderTestCase(Scenarios, TestCase):
    def test_the_tests_own_on_commit_callbacks_are_left_alone(self):
        with self.captureOnCommitCallbacks(execute=True):
            transaction.on_commit(lambda: create("the test's"))
            finished(workflow("w").then(use_on_commit).dispatch())
            assert self.names() == ["committed"]
        assert self.names() == ["committed", "the test's"]


class TestUnderTransactionTestCase(Scenarios, TransactionTestCase):
    pass


@pytest.mark.django_db
class TestUnderPytest(Scenarios):
    test_in_an_async_test = None


def test_a_function_handler_can_be_mocked(db):
    for name, flow in (("echo", fan_out(echo)), ("echo_async", fan_out(echo_async))):
        with mock.patch(f"tests.behaviour.common.{name}", return_value="mocked") as mocked:
            run = finished(flow.dispatch({"items": [7]}))
        assert outputs(run.state["out"]) == ["mocked"]
        mocked.assert_called_once_with({"items": [7]}, 7, 0)


def test_handlers_that_dispatch_for_ever_raise(db, handler):
    @handler
    def breed(state):
        if state["left"]:
            flow.dispatch({"left": state["left"] - 1})

    flow = workflow("breeding").then(breed)
    flow.dispatch({"left": 8})
    with pytest.raises(QueuetyError, match=r"more than 5 runs, the last of 'breeding'.*max_runs"):
        drain(max_runs=5)
    drain()
    assert [run.status for run in Workflow.objects.all()] == ["completed"] * 9


def test_a_run_that_would_never_end_raises(db, handler):
    @handler
    def loop(state):
        return {"_next_step": "loop"}

    run = workflow("w").then(loop).dispatch()
    with pytest.raises(QueuetyError, match=rf"step 'loop' of run {run.pk} .* 20 times.*max_repeats"):
        drain(max_repeats=20)


def test_a_run_that_is_retried_for_ever_raises_and_stops_its_neighbours(db, handler, connect):
    @handler
    async def sleeps(state):
        await asyncio.sleep(3600)

    connect(signals.workflow_failed, lambda workflow, **kwargs: retry_workflow(workflow))
    sleeper = workflow("w").then(sleeps).dispatch()
    fan_out().dispatch({"items": ["p"]})
    with pytest.raises(QueuetyError, match="step 'fan'"):
        drain(max_repeats=5)
    assert sleeper.steps.get().jobs.get().status == "pending"


def test_a_run_dispatched_after_a_skipped_wait_has_its_whole_deadline(db, handler):
    @handler
    def parent(state):
        return {"child": fan_out(echo, deadline=60).dispatch({"items": [1]}).pk}

    run = finished(workflow("w").then(parent).dispatch(delay=3600))
    assert counts(Workflow.objects.get(pk=run.state["child"])) == ("completed", 1, 0)


def test_a_run_retried_after_a_skipped_wait_has_its_whole_deadline(db, connect, calls):
    connect(signals.workflow_failed, lambda workflow, **kwargs: len(calls) == 1 and retry_workflow(workflow))
    assert finished(fan_out(deadline=60).dispatch({"items": ["ps"]}, delay=3600)).status == "completed"


def test_no_transaction_is_open_around_a_handler_unless_it_is_atomic(transactional_db, handler):
    @handler
    def look(state):
        return {current_job.step: connection.in_atomic_block}

    run = finished(workflow("w").then(look, "plain").then(look, "atomic", atomic=True).dispatch())
    assert run.state == {"plain": False, "atomic": True}


def test_ctrl_c_in_a_handler_stops_it(db, handler):
    @handler
    def interrupted(state):
        raise KeyboardInterrupt

    workflow("w").then(interrupted).dispatch()
    with pytest.raises(KeyboardInterrupt):
        drain()

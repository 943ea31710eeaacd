"""Storing a run: transactions and keys."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import UUID

import pytest
from asgiref.sync import async_to_sync
from django.db import connections, transaction

from django_queuety import InvalidTransition, cancel_workflow, pause_workflow, retry_workflow, workflow
from django_queuety.models import Step, Workflow
from django_queuety.testing import drain
from tests.app.models import Account
from tests.behaviour.common import fan_out, finished, nothing, run_items

simple = workflow("simple").then(nothing)


def at_once(action, count=6):
    """What `action` returned or raised in each of several threads, each with its own connection."""
    barrier = threading.Barrier(count)

    def act(_):
        with closing(connections["default"]) as connection:
            connection.ensure_connection()
            barrier.wait()
            try:
                return action()
            except InvalidTransition as error:
                return error

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(act, range(count)))


def test_dispatch_returns_the_stored_run(db):
    state = {"items": [1]}
    run = simple.dispatch(state)
    state["items"].append(2)
    stored = Workflow.objects.get()
    assert (run.name, run.status, run.error, run.state) == ("simple", "running", "", {"items": [1]})
    for field in Workflow._meta.concrete_fields:
        assert getattr(run, field.attname) == getattr(stored, field.attname)
    assert type(run.status) is str and simple.dispatch().state == {}


def test_a_rollback_leaves_nothing(transactional_db):
    with transaction.atomic():
        assert simple.dispatch(idempotency_key="k").pk
        transaction.set_rollback(True)
    assert (Workflow.objects.count(), Step.every.count(), drain()) == (0, 0, 0)


def test_adispatch_takes_the_same_arguments(db):
    account = Account.objects.create()

    async def view():
        run = await simple.adispatch({"ids": Account.objects.all()}, idempotency_key=1, unique_key=2, delay=3)
        return run.state, run.idempotency_key, run.unique_key

    assert async_to_sync(view)() == ({"ids": [account.pk]}, "1", "2")


@pytest.mark.parametrize(
    ("change", "live"), [(lambda run: run, True), (pause_workflow, True), (cancel_workflow, False), (finished, False)]
)
@pytest.mark.parametrize("item", ["s", "p"])
def test_which_runs_hold_their_keys(db, change, live, item):
    flow = fan_out()
    for key in ("idempotency_key", "unique_key"):
        first = change(flow.dispatch({"items": [item]}, **{key: "k"}))
        second = flow.dispatch({"items": ["s", "s"]}, **{key: "k"})
        held = live or key == "idempotency_key"
        assert (second == first, second.state["items"] == [item]) == (held, held)


def test_a_key_belongs_to_one_workflow_name_and_is_freed_with_its_run(db):
    first = finished(simple.dispatch(idempotency_key="k"))
    assert workflow("other").then(nothing).dispatch(idempotency_key="k") != first
    assert simple.dispatch(unique_key="k") != first
    first.delete()
    assert simple.dispatch(idempotency_key="k").status == "running"


def test_either_key_finds_its_run(db):
    first = simple.dispatch(idempotency_key=0, unique_key=UUID(int=1))
    assert simple.dispatch(idempotency_key="0", unique_key="free") == first
    assert simple.dispatch(idempotency_key="free", unique_key=str(UUID(int=1))) == first


@pytest.mark.parametrize(
    "arguments",
    [{key: bad} for key in ("idempotency_key", "unique_key") for bad in ("", " ", "k" * 256, "\0", "\ud800", True, [])]
    + [{"delay": -1}, {"delay": "5"}],
    ids=lambda arguments: ascii(arguments)[:30],
)
def test_a_bad_argument_is_refused(db, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        simple.dispatch(**arguments)
    assert not Workflow.objects.exists()


@pytest.mark.parametrize("key", ["idempotency_key", "unique_key"])
def test_a_race_for_a_key_makes_one_run(transactional_db, key):
    for number, wrap in enumerate([lambda action: action, transaction.atomic] * 2):
        assert len(set(at_once(wrap(lambda number=number: simple.dispatch(**{key: number}))))) == 1
    assert (Workflow.objects.count(), drain()) == (4, 4)


def test_two_retries_at_once_act_as_one(transactional_db, calls):
    run = run_items(["ps"])
    assert sorted(type(result).__name__ for result in at_once(lambda: retry_workflow(run.pk), 2)) == [
        "InvalidTransition",
        "Workflow",
    ]
    assert (finished(run).status, len(calls)) == ("completed", 2)

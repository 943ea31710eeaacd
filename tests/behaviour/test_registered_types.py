"""The project's own types, and the rarer built-in ones, through workers and every reader."""

import io
import json
from dataclasses import asdict, dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

import numpy
import pydantic
import pytest
from django.core.management import call_command
from django.urls import reverse

from django_queuety import DefinitionError, SerializationError, codec, register_type, retry_workflow, workflow
from django_queuety.codec import registry
from django_queuety.models import Job, Workflow
from django_queuety.testing import drain
from tests.app.models import Account
from tests.behaviour.common import echo, echo_async, errors, finished, nothing, outputs, run_items
from tests.support import docs


@dataclass(frozen=True)
class Money:
    amount: Decimal
    currency: str


class Pair(NamedTuple):
    left: object
    right: object


class User(pydantic.BaseModel):
    id: UUID
    tags: set[str]


register_type(Money, "test.Money", asdict, lambda fields: Money(**fields))
register_type(Pair, "test.Pair", list, Pair._make)
register_type(User, "test.User", User.model_dump, User.model_validate)

EURO = Money(Decimal("1.50"), "EUR")
ID = UUID(int=1)
VALUES = [EURO, Pair(EURO, {Pair(1, 2)}), User(id=ID, tags={"a"}), {EURO: 1, ID: b"\xff", None: {10, 9}}]


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_by_class", dict(registry._by_class))
    monkeypatch.setattr(registry, "_by_name", dict(registry._by_name))


async def plan(state):
    """The first generator must not be used up by the try that meets the QuerySet on the event loop."""
    return {
        "items": (value for value in state["given"]),
        "keys": Account.objects.all(),
        "names": (Account.objects.get(pk=pk).name for pk in state["accounts"]),
        date(2030, 1, 2): [numpy.bool_(True), Path("a"), state[EURO].keys()],
    }


def spoil(state, item, index):
    with pytest.raises(TypeError, match="read-only"):
        state["tags"].add(item)
    return state["tags"]


@pytest.mark.parametrize("runner", ["drain", "worker"])
def test_values_come_back_through_every_hand_over(worker, runner):
    account = Account.objects.create(name="a")
    flow = workflow("w", max_attempts=1).then(plan).for_each("items", echo, "out").for_each("items", echo_async, "too")
    state = {"given": VALUES, "accounts": [account.pk], "tags": {"x"}, EURO: {"k": 1}}
    run = flow.for_each("keys", spoil, "spoiled").dispatch(state)
    if runner == "worker":
        assert worker("--burst", ready=False).wait() == 0
    else:
        drain()
    run.refresh_from_db()
    assert (run.status, run.error) == ("completed", "")
    for found in (run.state["items"], outputs(run.state["out"]), outputs(run.state["too"])):
        assert (found, list(map(type, found))) == (VALUES, list(map(type, VALUES)))
    assert (run.state["keys"], run.state["names"]) == ([account.pk], ["a"])
    assert (run.state[date(2030, 1, 2)], outputs(run.state["spoiled"])) == ([True, "a", ["k"]], [{"x"}])


def test_the_admin_and_the_command_show_them(admin_client):
    run = finished(workflow("w").for_each("items", echo, "out").dispatch({"items": VALUES, ID: 1, EURO: 2}))
    printed = io.StringIO()
    call_command("queuety", "status", run.pk, "--json", "--with-state", stdout=printed)
    document = json.loads(printed.getvalue())
    euro = {"amount": "1.50", "currency": "EUR"}
    assert document["state"]["items"] == [
        euro,
        [euro, [[1, 2]]],
        {"id": str(ID), "tags": ["a"]},
        {json.dumps(euro): 1, str(ID): "/w==", "null": [9, 10]},
    ]
    assert document["state"][str(ID)] == 1
    assert document["steps"][0]["winner"]["output"] == euro

    registry._by_name.clear()
    for page in (
        reverse("admin:django_queuety_workflow_change", args=[run.pk]),
        reverse("admin:django_queuety_job_changelist"),
        reverse("admin:django_queuety_job_change", args=[Job.objects.order_by("pk").first().pk]),
    ):
        assert "test.Money({" in admin_client.get(page).content.decode()


def test_a_name_that_the_reader_does_not_know_fails_only_that_run(worker):
    register_type(complex, "only.here", str, complex)
    unknown = workflow("w").then(nothing).dispatch({"z": 1j})
    no_list = workflow("w").then(nothing).for_each("items", echo).dispatch({"items": 1})
    assert worker("--burst", ready=False).wait() == 0
    unknown.refresh_from_db()
    assert "Cannot read a stored 'only.here'" in unknown.error and "register_type()" in unknown.error
    assert "must be a list" in Workflow.objects.get(pk=no_list.pk).error
    assert finished(retry_workflow(unknown)).status == "completed"


def test_items_of_a_registered_type_are_named(db):
    assert "must be a list, but is a test.Money." in run_items(EURO, echo).error


def test_a_subclass_is_stored_only_if_it_comes_back_as_itself():
    @dataclass(frozen=True)
    class Fee(Money):
        reason: str = ""

    register_type(Path, "path", str, Path)
    assert codec.decode(codec.encode(Path("a"))) == Path("a")

    class Tip(Money): ...

    with pytest.raises(SerializationError, match=r"Tip is a subclass of the registered 'test\.Money'"):
        codec.encode(Tip(1, "EUR"))
    with pytest.raises(SerializationError, match=r"Fee is a subclass of the registered 'test\.Money'"):
        codec.encode(Fee(1, "EUR"))
    register_type(Fee, "test.Fee", asdict, lambda fields: Fee(**fields))
    assert codec.decode(codec.encode(Fee(1, "EUR", "late"))) == Fee(1, "EUR", "late")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((complex, "test.Money", str, complex), "the name of .*Money"),
        ((Money, "other", str, str), "already registered as 'test.Money'"),
        ((dict, "d", str, str), "dict cannot be registered"),
        ((object, "o", str, str), "object cannot be registered"),
        ((EURO, "e", str, str), "takes a class"),
        ((complex, "", str, str), "printable characters"),
        ((complex, "c", None, str), "must be functions"),
    ],
)
def test_a_bad_registration_is_refused(arguments, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        register_type(*arguments)


def test_a_reloaded_class_takes_the_place_of_the_old_one():
    reloaded = type("Money", (), {"__module__": __name__, "__init__": lambda self, fields: None})
    register_type(reloaded, "test.Money", vars, reloaded)
    assert type(codec.decode(codec.encode(EURO))) is reloaded


@pytest.mark.parametrize(
    ("encode", "complaint"),
    [
        (lambda value: 1 / 0, "the encode of 'c' raised ZeroDivisionError"),
        (lambda value: value, "MAX_DEPTH"),
        (lambda value: [object()], "object is not a storable type"),
    ],
)
def test_a_broken_encode_is_named(settings, encode, complaint):
    settings.QUEUETY = {"MAX_DEPTH": 200}
    register_type(complex, "c", encode, complex)
    with pytest.raises(SerializationError, match=rf"value\[0\].*{complaint}"):
        codec.encode([1j])


def test_a_broken_decode_fails_the_job_by_name(db):
    register_type(complex, "c", str, lambda text: 1 / 0)
    run = run_items([1j], echo)
    assert errors(run) == ["SerializationError"]
    assert "Cannot read a stored 'c': its decode raised ZeroDivisionError" in run.error


def test_the_manuals_example(db, tmp_path, monkeypatch):
    docs.extract("docs/values.md", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    import prices

    run = finished(prices.pricing.dispatch({"prices": [prices.Money(Decimal(1), "EUR")]}))
    assert run.state == {"prices": [prices.Money(Decimal(1), "EUR")], "currencies": {"EUR"}}


@dataclass(frozen=True)
class Line:
    price: Money
    tags: tuple[str, ...] = ()


register_type(Line, "test.Line", vars, lambda fields: Line(**fields))


def test_vars_keeps_a_registered_value_inside_another():
    assert codec.decode(codec.encode(Line(EURO))).price == EURO


def test_a_set_is_refused_if_a_member_would_come_back_unhashable():
    with pytest.raises(SerializationError, match="a Line cannot be stored in a set"):
        codec.encode({Line(EURO, ("x",))})


def test_a_coroutine_is_refused_with_the_advice_to_await_it():
    coroutine = echo_async({}, 1, 0)
    with pytest.raises(SerializationError, match="await it first"):
        codec.encode([coroutine])
    coroutine.close()

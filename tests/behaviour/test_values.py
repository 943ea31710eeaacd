"""Stored values: what one handler returns is what the next one gets."""

import enum
import itertools
import tracemalloc
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy
import pydantic
import pytest
from django.db import connection
from django.db.models import BigIntegerField, Case, Count, IntegerChoices, TextChoices, When
from django.db.models.functions import Abs
from django.http import QueryDict
from django.test.utils import CaptureQueriesContext
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from freezegun import freeze_time
from hypothesis import given
from hypothesis import strategies as st

from django_queuety import SerializationError, codec, workflow
from django_queuety.models import Workflow
from tests.app.models import Account
from tests.behaviour.common import echo, errors, fan_out, finished, nothing, outputs, run_items

AWKWARD = ["$", "v", '{"$":', "\0", "\ud800", "\udc00", "\ud83d\ude00", "😀", "\t", "\n", ",\r", '"', "\\", "%s", ":x"]
texts = st.text(max_size=5) | st.lists(st.sampled_from(AWKWARD), max_size=3).map("".join)
keys = texts | st.integers() | st.none() | st.booleans() | st.uuids() | st.dates() | st.binary(max_size=3)
zones = st.sampled_from([None, UTC, timezone(timedelta(hours=-3, seconds=7)), ZoneInfo("Europe/Berlin")])
values = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(),
        st.floats(allow_nan=False, allow_infinity=False),
        st.decimals(allow_nan=False, allow_infinity=False),
        texts,
        st.binary(max_size=5),
        st.sets(keys, max_size=1),
        st.uuids(),
        st.dates(),
        st.timedeltas(),
        st.times(timezones=zones),
        st.datetimes(timezones=zones),
    ),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=10,
)


def assert_same(found, expected):
    """`repr` tells 1 from 1.0 and shows the order of keys; `==` tells two surrogates from one character."""
    assert (found, repr(found)) == (expected, repr(expected))


@given(values)
def test_a_value_round_trips_as_printable_ascii(value):
    text = codec.encode(value)
    assert text.isascii() and text.isprintable()
    assert_same(codec.decode(text), value)


@given(st.dictionaries(keys, values, max_size=4))
def test_a_state_and_its_lists_are_cut_without_being_parsed(state):
    entries = codec.split_state(codec.join_state(codec.encode_state(state)))
    assert_same({codec.decode(key): codec.decode(text) for key, text in entries.items()}, state)
    for text, value in zip(entries.values(), state.values(), strict=True):
        assert codec.count_items(text) == (len(value) if isinstance(value, list) else None)
        if isinstance(value, list):
            assert_same([codec.decode(item) for item in codec.Items(text).between(0, len(value))], value)


@given(st.lists(st.integers(0, 1500), max_size=12), st.integers(0, 12), st.integers(0, 14))
def test_any_stretch_of_a_long_list_is_cut_right(sizes, first, stop):
    items = [f"{position},\r" + "x" * size for position, size in enumerate(sizes)]
    [text] = codec.encode_state({"items": items}).values()
    assert [codec.decode(item) for item in codec.Items(text).between(first, stop)] == items[first:stop]


SAMPLES = [
    *AWKWARD,
    *(None, True, -(10**4300) + 1, 2**64, -0.0, 1.0, 1e308, 5e-324, Decimal("1.10"), UUID(int=7)),
    *(date.min, time(1, 2, 3, 4), timedelta.min, datetime.max, datetime(2020, 1, 1, tzinfo=UTC)),
    datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    {"z": 1, "a": 2, 1: "int", "1": "str", "\0\ud800": []},
    {None: 1, True: 2, 1.5: 3, UUID(int=1): 4, date.min: 5, Decimal("2.50"): 6, b"k": 7, frozenset([1]): 8},
    *(b"", b"\0\xff", set(), {1, 2}, frozenset("a"), {(1, (2, "x"))}, {frozenset([date.min])}),
    {"$": "aggregate", "v": 1},
    {"$": "uuid", "v": "no"},
]


@pytest.mark.parametrize("stream", [False, True])
def test_values_survive_every_hand_over(db, handler, stream):
    @handler
    def plan(state):
        return {"items": list(state["given"].values()), 5: state["given"]}

    @handler
    async def reducer(state, for_each):
        return {"results": for_each["results"]}

    flow = workflow("w").then(plan).for_each("items", echo, "out", reducer_class=reducer, stream_results=stream)
    run = finished(flow.dispatch({"given": dict(enumerate(SAMPLES))}))
    jobs = run.steps.last().jobs.all()
    for found in (run.state[5].values(), outputs(run.state), (job.item for job in jobs), (job.output for job in jobs)):
        assert_same(list(found), SAMPLES)


class Colour(TextChoices):
    RED = "r"
    TAG = "$"


class Size(IntegerChoices):
    BIG = 3


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        ((1, (2,)), [1, [2]]),
        (range(3, 0, -1), [3, 2, 1]),
        (namedtuple("Pair", "a b")(1, 2), [1, 2]),
        ([Colour.RED, Size.BIG], ["r", 3]),
        ({Colour.TAG: 1}, {"$": 1}),
        ({Size.BIG: 1, gettext_lazy("key"): 2}, {3: 1, "key": 2}),
        (enum.Enum("Mixed", {"A": "a"}, type=str).A, "a"),
        (enum.IntFlag("Bits", "A B")(3), 3),
        ([gettext_lazy("text"), mark_safe("<b>")], ["text", "<b>"]),
        ({Path("a"): PurePosixPath("/b/c")}, {"a": "/b/c"}),
        ([numpy.bool_(True), numpy.int8(-3), numpy.uint64(2**63), numpy.str_("s")], [True, -3, 2**63, "s"]),
        ({numpy.int64(1): [numpy.float32(0.5), numpy.float64(0.1), numpy.longdouble(2)]}, {1: [0.5, 0.1, 2.0]}),
        ([{"a": 1}.keys(), {"a": 1}.values(), OrderedDict(a=1).items()], [["a"], [1], [["a", 1]]]),
        (((n for n in range(size)) for size in (0, 10_000)), [[], list(range(10_000))]),
        ([bytearray(b"a"), memoryview(b"b")], [b"a", b"b"]),
        ([OrderedDict(a=1), defaultdict(list, b=[])], [{"a": 1}, {"b": []}]),
    ],
)
def test_what_becomes_a_plain_value(value, plain):
    found = codec.decode(codec.encode(value))
    assert_same(found, plain)
    assert type(found) is type(plain)


def test_a_queryset_becomes_its_keys_or_its_rows(db):
    a, b = (Account.objects.create(name=name).pk for name in "ab")
    accounts = Account.objects.order_by("-name")
    evaluated = accounts.all()
    list(evaluated)
    for queryset, expected in [
        (accounts, [b, a]),
        (evaluated, [b, a]),
        (accounts[1:], [a]),
        (accounts.none(), []),
        (accounts.prefetch_related("entries").annotate(n=Count("entries")).filter(n=0), [b, a]),
        (Account.objects.filter(pk=a).union(Account.objects.filter(pk=b)).order_by("name"), [a, b]),
        (accounts.values("name"), [{"name": "b"}, {"name": "a"}]),
        (accounts.values_list("pk", "name", named=True), [[b, "b"], [a, "a"]]),
        (accounts.values_list("name", flat=True), ["b", "a"]),
    ]:
        assert outputs(run_items(queryset, echo).state["out"]) == expected


def test_a_queryset_selects_only_its_keys_and_a_loaded_one_nothing(db):
    Account.objects.create()
    accounts = Account.objects.all()
    with CaptureQueriesContext(connection) as queries:
        codec.encode(accounts)
    assert len(queries) == 1 and "name" not in queries[0]["sql"]
    list(accounts)
    with CaptureQueriesContext(connection) as queries:
        codec.encode(accounts)
    assert not queries


def rows_with_a_bad_last_one(state, item, index):
    """The database raises an overflow if it is asked for the last row."""
    number = Case(When(name="last", then=-(2**63)), default=1, output_field=BigIntegerField())
    return Account.objects.values_list(Abs(number), flat=True)


@pytest.mark.parametrize("runner", ["drain", "worker"])
def test_a_queryset_is_refused_before_it_is_loaded_whole(worker, settings, runner):
    Account.objects.bulk_create(Account(name=name) for name in [*map(str, range(3000)), "last"])
    settings.QUEUETY = {"MAX_VALUE_BYTES": 500}
    with pytest.raises(SerializationError, match="MAX_VALUE_BYTES"):
        fan_out().dispatch({"items": rows_with_a_bad_last_one({}, 0, 0)})
    run = fan_out(rows_with_a_bad_last_one).dispatch({"items": [0]})
    if runner == "worker":
        assert worker("--burst", ready=False).wait() == 0
    assert "MAX_VALUE_BYTES" in finished(run).error


def test_an_endless_generator_is_refused_in_bounded_memory(settings):
    settings.QUEUETY = {"MAX_VALUE_BYTES": 500_000}
    endless = (n % 100 for n in itertools.count())
    tracemalloc.start()
    try:
        with pytest.raises(SerializationError, match="MAX_VALUE_BYTES"):
            codec.encode(endless)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000
    assert next(endless, "closed") == "closed"


def test_equal_sets_are_stored_as_equal_text():
    assert list({0, 8}) != list({8, 0})
    assert codec.encode({0, 8}) == codec.encode({8, 0})


def test_a_moment_stored_under_freezegun_round_trips(db):
    import datetime as module  # freezegun's classes are those that the module has while time is frozen.

    with freeze_time("2030-01-02 03:04:05"):
        state = {"now": module.datetime.now(UTC), "today": module.date.today(), "items": []}
        run = fan_out(echo).dispatch(state)
        assert run.state["now"] == state["now"]
    assert "Fake" not in Workflow.objects.get().stored_state
    assert_same(finished(run).state["now"], datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC))
    assert_same(run.state["today"], date(2030, 1, 2))
    stored = 'at"\t{"$":"FakeDatetime","v":["2030-01-02T00:00:00",null,0]}'
    Workflow.objects.update(stored_state=f'"{stored}')
    assert Workflow.objects.get().state == {"at": datetime(2030, 1, 2)}


@pytest.mark.parametrize(
    ("value", "kind"),
    [({1}, "a set"), (b"x", "a bytes object"), ({1: 2}, "a dict"), (UUID(int=1), "a UUID"), (1.5, "a float")],
)
def test_items_that_are_no_list_are_named(db, value, kind):
    assert f"must be a list, but is {kind}." in run_items(value, echo).error


def test_an_async_handler_may_return_a_queryset(db, handler):
    @handler
    async def plan(state):
        return {"items": Account.objects.all()}

    account = Account.objects.create()
    assert finished(workflow("w").then(plan).dispatch()).state == {"items": [account.pk]}


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (float("nan"), "not a finite number"),
        (float("-inf"), "not a finite number"),
        (Decimal("NaN"), "not a finite number"),
        (10**4300, "4,300 digits"),
        (numpy.float32("nan"), "not a finite number"),
        (numpy.timedelta64(1, "ns"), "numpy.timedelta64 is not a storable type"),
        (numpy.zeros(2), "use its tolist"),
        ({(1,): 1}, "not tuple"),
        ({Path("a"): 1, "a": 2}, "would come back as one"),
        ({range(2)}, "a range cannot be stored in a set"),
        (object(), "add its class with register_type"),
        (make_dataclass("Point", ["x"])(1), "Point is not a storable type; use dataclasses.asdict"),
        (pydantic.create_model("User")(), "User is not a storable type; use its model_dump"),
        (Account(pk=1), "store its primary key"),
        (enum.Enum("Plain", "A").A, "Plain"),
        (iter([]), "use a list"),
        (QueryDict("a=1&a=2"), "QueryDict"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_with_its_path(db, handler, value, reason):
    with pytest.raises(SerializationError, match=rf"state\['a'\]\[1\]\['b'\]: .*{reason}"):
        fan_out().dispatch({"a": [0, {"b": value}]})
    assert not Workflow.objects.exists()

    @handler
    def branch(state, item, index):
        return {"b": [value]}

    run = run_items([0], branch)
    assert errors(run) == ["SerializationError"]
    assert "output['b'][0]" in run.error and reason in run.error


@pytest.mark.parametrize("state", [[], "text", 0, QueryDict("a=1"), {"_next_step": "nothing"}, {(1,): 1}])
def test_a_state_is_a_dict_of_data(state):
    with pytest.raises(SerializationError, match="Cannot store state"):
        workflow("w").then(nothing).dispatch(state)


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError("no words")


@pytest.mark.parametrize(
    ("error", "recorded"),
    [
        (ValueError("a\0b\ud800c"), r"a\x00b\ud800c"),
        (ValueError("😀 %s :name \t\n"), "😀 %s :name \t\n"),
        (ValueError("x" * 1_000_000), "characters cut"),
        (Unspeakable(), "cannot be read"),
    ],
    ids=["NUL", "marks", "long", "__str__"],
)
def test_recording_an_error_never_fails(db, handler, signal_log, error, recorded):
    @handler
    def branch(state, item, index):
        raise error

    for tolerated in (1, 0):
        run = run_items([0], branch, max_attempts=1, max_failures=tolerated)
        [failure] = run.state["out"]["failures"]
        assert failure["error_type"] == type(error).__name__ and recorded in failure["error_message"]
    assert recorded in run.error == signal_log.get(signal="workflow_failed").error

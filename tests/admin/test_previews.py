from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from django_queuety import codec
from django_queuety.codec.showing import LONGEST_ESCAPE
from django_queuety.reports import previews, wording
from tests.admin import flows

_keys = st.text(max_size=3) | st.integers() | st.just("$") | st.uuids() | st.none()
_leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.dates()
_rare = st.binary(max_size=5) | st.sets(_keys, max_size=2)
_values = st.recursive(
    _leaves | _rare | st.text(st.characters(exclude_categories=()), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_keys, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(_keys, _values, max_size=3))
@example({'"': {"$": [1e-7, "\ud800\udc00"]}})
def test_a_value_cut_anywhere_can_be_shown(value):
    for is_state, stored in ((False, codec.encode(value)), (True, codec.join_state(codec.encode_state(value)))):
        assert previews.output_preview(stored, len(stored), is_state=is_state) == previews.Preview(value, cut=False)
        for limit in range(len(stored)):
            shown = previews.output_preview(stored[: limit * LONGEST_ESCAPE + 1], limit, is_state=is_state)
            assert ("…" in shown.block) if shown.cut else (shown.value == value)
            assert shown.line.isprintable()


@pytest.mark.parametrize(
    ("value", "limit", "line"),
    [
        ([1, 22, 333], 6, "[1, 22, …]"),
        ([[1, 2], [3]], 6, "[[1, 2], …]"),
        (2**512, 5, "13407…"),
        ("日本語😀😀😀", 6, "'日本語😀😀…'"),
        (b"abcdefghijklmnopqrstuvwxyz", 27, "b'abcdef'…"),
        ({"key": 1, "long key": 2}, 14, "{'key': 1, 'long…': …}"),
        ({"a": {"b": "héllo"}}, 12, "{'a': {'b': 'h…'}}"),
        ({1: "one", 2: "two"}, 33, "{1: 'one', 2: 'tw…'}"),
        ([date(2020, 1, 2), Decimal(1)], 40, "[datetime.date(2020, 1, 2), …]"),
        ([1.5e30], 5, "[1.5e…]"),
    ],
)
def test_what_is_missing_reads_as_an_ellipsis(value, limit, line):
    assert previews.preview(codec.encode(value), limit).line == line


def test_a_registered_type_is_shown_without_its_code():
    stored = '[{"$":"registered","v":["shop.Unknown",{"cents":5,"note":"a long note"}]}]'
    assert previews.preview(stored, 100).line == "[shop.Unknown({'cents': 5, 'note': 'a long note'})]"
    assert previews.preview(stored, 64).line == "[shop.Unknown({'cents': 5, 'note': 'a long…'})]"


@pytest.mark.django_db
def test_keys_on_both_sides_of_a_huge_value_are_found():
    run = flows.finished(flows.fan_out(stream_results=True), {"items": [1, 2], "huge": list(range(200_000)), "z": 1})
    state = previews.state_preview(run.pk)
    items, huge, z, results = state.entries
    assert (items.key, items.length, z.preview.value, state.complete) == ("items", 2, 1, False)
    assert huge.preview.cut and huge.length is None and len(huge.preview.block) < 10_000
    assert (results.key, results.step_id) == ("each_results", run.steps.get().pk)


def test_times_and_rates_are_short(settings):
    spans = [0.0004, 0.25, 2.54, 59.9, 60, 3725, 90_000]
    assert [*map(wording.seconds, spans)] == ["0 ms", "250 ms", "2.5 s", "59 s", "1 min", "1 h 2 min", "1 d 1 h"]
    assert [*map(wording.rate, [12_345.6, 2.54, 0.5, 0.001])] == ["12,346/s", "2.5/s", "30/min", "3.6/h"]
    settings.TIME_ZONE = "Asia/Tokyo"
    noon = int(datetime(2030, 5, 1, 3, tzinfo=UTC).timestamp()) * 10**6
    assert (wording.moment(noon), wording.moment(noon, noon + 10**6)) == ("2030-05-01 12:00:00", "12:00:00")

from argparse import ArgumentTypeError
from datetime import timedelta

import pytest

from django_queuety.management import arguments


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("30d", 30 * 86400),
        (" 30 Days ", 30 * 86400),
        ("30\N{NO-BREAK SPACE}d", 30 * 86400),
        ("2 weeks", 14 * 86400),
        ("1h30m", 5400),
        ("1 hour, 30 min", 5400),
        ("1.5H", 5400),
        ("01:30:00", 5400),
        ("P1DT1H", 90000),
        ("0", 0),
        ("0s", 0),
        (timedelta(days=1, microseconds=5), 86400.000005),
    ],
)
def test_an_age_is_read_as_typed(text, seconds):
    assert arguments.age(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    "text", ["", "30", "-1d", "6M", "6mo", "1y", "1,5h", "1,000d", "1:30", "d", "1d 5", "P6M", "nan", "9" * 400 + "d"]
)
def test_an_age_that_could_mean_two_things_or_none_is_refused(text):
    with pytest.raises(ArgumentTypeError, match="such as"):
        arguments.age(text)


def test_a_bare_delay_is_seconds():
    assert arguments.duration("1.5") == timedelta(seconds=1.5)


@pytest.mark.parametrize("text", [1042, "1042", " 1042\r", "#1042", "index_site #1042", "1,042"])
def test_an_id_is_read_as_pages_show_it(text):
    assert arguments.run_id(text) == 1042


@pytest.mark.parametrize("text", ["", "abc", "-1", "1.5", "1,2", "1 2", "\N{SUPERSCRIPT TWO}", "9" * 5000])
def test_anything_else_is_no_id(text):
    with pytest.raises(ArgumentTypeError, match="a run's id"):
        arguments.run_id(text)

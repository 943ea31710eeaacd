import io
from datetime import timedelta

import pytest
from django.core.management import CommandError

from django_queuety.models import Workflow

SINGLE = "tests.commands.flows.single"


def test_it_stores_a_run_with_the_state(queuety):
    said = queuety("dispatch", SINGLE, "--state", '{"city": "Zürich", "n": [1, 2.5]}')
    run = Workflow.objects.get()
    assert run.state == {"city": "Zürich", "n": [1, 2.5]}
    assert said == f"Run {run.pk} (single) is running.\n"


@pytest.mark.parametrize("flag", ["--idempotency-key", "--unique-key"])
def test_a_key_gives_the_same_run_again(queuety, flag):
    first, second = (queuety("dispatch", "tests.commands.flows:single", flag, "monday", "--json") for _ in range(2))
    assert first == second == {"id": Workflow.objects.get().pk, "name": "single", "status": "running"}


@pytest.mark.parametrize("flag", ["--idempotency-key", "--unique-key"])
def test_it_says_when_a_held_key_started_nothing(queuety, flag):
    first, second = (queuety("dispatch", SINGLE, flag, "monday") for _ in range(2))
    assert second == f"Nothing was started: run {Workflow.objects.get().pk} already holds the key.\n{first}"


@pytest.mark.parametrize("delay", ["2h", 7200, timedelta(hours=2)])
def test_call_command_takes_keywords_as_text_or_values(queuety, delay):
    assert queuety("dispatch", SINGLE, state={"a": 1}, delay=delay, verbosity=0) == ""
    run = Workflow.objects.get()
    assert run.state == {"a": 1}
    assert abs(run.steps.get().started_at - run.created_at - timedelta(hours=2)) < timedelta(minutes=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_state_comes_from_a_file_or_standard_input(queuety, tmp_path, monkeypatch, encoding):
    content = '{\r\n"city": "Zürich"\r\n}\r\n'.encode(encoding)
    (tmp_path / "state.json").write_bytes(content)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    queuety("dispatch", SINGLE, "--state-file", tmp_path / "state.json")
    queuety("dispatch", SINGLE, "--state-file", "-")
    assert [run.state for run in Workflow.objects.all()] == [{"city": "Zürich"}] * 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["single"], "dotted path"),
        (["tests/commands/flows.py"], "dotted path"),
        (["tests.nowhere.single"], "Cannot import tests.nowhere: ModuleNotFoundError"),
        (["tests.commands.flows.singel"], "Did you mean 'single'"),
        (["tests.commands.flows.echo"], "has no workflow 'echo'"),
        ([SINGLE, "--state", "{'a': 1}"], "not valid JSON.*double quotes"),
        ([SINGLE, "--state", ""], "is empty"),
        ([SINGLE, "--state", "null"], "must be a JSON object.*not null"),
        ([SINGLE, "--state", "[1]"], "not an array"),
        ([SINGLE, "--state", '{"a": 1, "a": 2}'], "'a' appears twice"),
        ([SINGLE, "--state", '{"a": [NaN]}'], r"state\['a'\]\[0\]"),
        ([SINGLE, "--state", "[" * 100_000], "cannot be read"),
        ([SINGLE, "--state", __file__], "use --state-file"),
        ([SINGLE, "--state", "{}", "--state-file", "-"], "not both"),
        ([SINGLE, "--state-file", "missing.json"], "Cannot read missing.json"),
        ([SINGLE, "--unique-key", ""], "unique_key is empty"),
        ([SINGLE, "--delay", "soon"], "such as 30d"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_mistake_is_named_and_stores_nothing(queuety, arguments, complaint):
    with pytest.raises(CommandError, match=complaint):
        queuety("dispatch", *arguments)
    assert not Workflow.objects.exists()

"""`list`, `status` and the four operations."""

import datetime
import json
from decimal import Decimal

import pytest
from django.core.management import CommandError
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_queuety.management.subcommands import listing
from django_queuety.testing import drain
from tests.commands import flows

NASTY = "\x1b[2J\x1b]0;title\x07\r\x9b31m\u202e\nRun 1 (fan) is completed."


def test_status_gives_counts_grouped_failures_and_the_retry(queuety):
    run = flows.fan.dispatch({"items": [1, "first", 3, "second", 5]})
    drain()
    text = queuety("status", run.pk)
    assert text.startswith(f"Run {run.pk} (fan) is failed.\n")
    assert ["fan", "for_each", "all", "failed", "5", "3", "2", "0", "0", "0"] in [
        line.split()[:10] for line in text.splitlines()
    ]
    assert "2 x PermanentError in fan, at " in text and "    Branch 1: first\n" in text
    assert "Winner of fan (only the first success): branch 0" in text
    assert "runs 2 failed branches, keeps 3 results" in text
    assert "Traceback" not in text and "raise PermanentError(item)" in queuety("status", run.pk, "-v", "2")

    found = queuety("status", run.pk, "--json")
    assert (found["id"], found["status"], found["reason"]) == (run.pk, "failed", None)
    [step], [group] = found["steps"], found["failures"]
    assert (step["total"], step["succeeded"], step["failed"], step["settled"]) == (5, 3, 2, False)
    assert (group["count"], group["error_type"], group["error_message"]) == (2, "PermanentError", "first")


def test_status_shows_the_winner(queuety):
    run = flows.race.dispatch({"items": ["no", 21, 5]})
    drain()
    assert "Winner of race: branch 1, item 21, output 42\n" in queuety("status", run.pk)
    [step] = queuety("status", run.pk, "--json")["steps"]
    assert (step["winner"]["item"], step["winner"]["output"], step["superseded"]) == (21, 42, 1)


def test_json_leaves_out_a_winner_s_value_rather_than_cut_it(queuety):
    run = flows.race.dispatch({"items": [[0] * 200]})
    drain()
    winner = queuety("status", run.pk, "--json")["steps"][0]["winner"]
    assert winner["item"] == [0] * 200 and "output" not in winner


def test_status_and_list_say_why_a_run_waits(queuety):
    run = flows.single.dispatch()
    assert "Waiting: No worker is serving the queue" in queuety("status", run.pk)
    assert "No worker is serving the queue" in queuety("list")
    assert queuety("status", run.pk, "--json")["reason"]["code"] == "no_worker"


def test_the_state_is_shown_whole_when_asked_for(queuety):
    noon = datetime.time(12, 0, 0, 5, datetime.UTC)
    run = flows.streamed.dispatch({"items": [Decimal("1.10"), datetime.timedelta(days=1)], "at": noon})
    drain()
    assert "state" not in queuety("status", run.pk, "--json")
    state = queuety("status", run.pk, "--json", "--with-state")["state"]
    assert [entry["output"] for entry in state["fan_results"]["results"]] == ["2.20", "P2DT00H00M00S"]
    assert state["at"] == "12:00:00.000005+00:00"
    assert "Decimal('1.10')" in queuety("status", run.pk, "--with-state")


def test_stored_text_cannot_drive_the_terminal_or_forge_a_line(queuety):
    run = flows.fan.dispatch({"items": [[NASTY], NASTY], NASTY: NASTY}, idempotency_key=NASTY)
    drain()
    for text in (queuety("status", run.pk, "--with-state", "--watch", "-v", "2"), queuety("list")):
        assert "\\x1b[2J" in text and text.replace("\n", "").isprintable()
        assert "\nRun 1 (fan) is completed." not in text
    raw = queuety("status", run.pk, json=True)
    assert raw.rstrip().isprintable() and json.loads(raw)["failures"][0]["error_message"] == NASTY


def test_list_filters_and_pages_newest_first(queuety, monkeypatch):
    assert queuety("list") == "There are no runs.\n"
    monkeypatch.setattr(listing, "_PAGE", 2)
    failed = flows.fan.dispatch({"items": ["no", 1]})
    done = [flows.single.dispatch().pk for _ in range(4)][::-1]
    drain()

    def ids(*arguments):
        return [run["id"] for run in queuety("list", "--json", *arguments)]

    assert ids() == [*done, failed.pk]
    assert ids("--limit", 3) == done[:3]
    assert ids("--status", "Failed, paused") == ids("--name", "fan") == [failed.pk]
    assert queuety("list", "--status", "failed").splitlines()[1].split()[3:7] == ["fan", "2/2", "(1", "failed)"]
    assert "There are more" in queuety("list", "--limit", 4) and "more" not in queuety("list", "--limit", 5)
    with pytest.raises(CommandError, match="Did you mean 'cancelled'"):
        queuety("list", "--status", "canceled")


def test_list_makes_as_many_queries_for_many_runs_as_for_one(queuety):
    counts = []
    for runs in (1, 15):
        for _ in range(runs):
            flows.single.dispatch()
        with CaptureQueriesContext(connection) as queries:
            queuety("list")
        counts.append(len(queries))
    assert counts[0] == counts[1]


def test_each_operation_moves_the_run(queuety):
    run = flows.fan.dispatch({"items": ["no"]})
    drain()
    for verb, status in [("retry", "running"), ("pause", "paused"), ("resume", "running"), ("cancel", "cancelled")]:
        assert queuety(verb, f"#{run.pk}") == f"Run {run.pk} (fan) is {status}.\n"
        run.refresh_from_db()
        assert run.status == status
    with pytest.raises(CommandError, match="it is cancelled, not failed"):
        queuety("retry", run.pk)


@pytest.mark.parametrize("verb", ["status", "retry", "cancel", "pause", "resume", "wake", "approve", "reject"])
@pytest.mark.parametrize("missing", [987654, 10**19 - 1])
def test_an_unknown_run_is_named(queuety, verb, missing):
    with pytest.raises(CommandError, match=f"run {missing} does not exist"):
        queuety(verb, missing)

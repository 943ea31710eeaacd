"""`stats` and `health`."""

import pytest
from django.core.management import CommandError
from django.db.models import F

from django_queuety import db as database
from django_queuety import pause_workflow
from django_queuety.engine.presence import Condition, Identity, beat
from django_queuety.models import Job, Step, Worker
from django_queuety.testing import drain
from django_queuety.units import SECOND
from tests.commands import flows
from tests.support.waiting import wait_until


def register(number, *queues, stopping=False, host="here"):
    beat(database.borrow(), Identity(number, host, 1, queues, 1, 1, 1), Condition(stopping=stopping))


def default(queuety):
    return queuety("stats", "--json")["queues"]["default"]


def test_health_needs_a_worker_that_is_live_and_not_stopping(queuety):
    register(1, stopping=True)
    register(2)
    Worker.objects.filter(pk=2).update(expires_us=F("heartbeat_us") - SECOND)
    with pytest.raises(CommandError, match="no live worker"):
        queuety("health")
    register(3, "mail")
    assert queuety("health") == "Healthy: 1 live worker.\n"


def test_health_asks_about_each_queue_and_a_host(queuety):
    register(1, "mail")
    assert queuety("health", "--queues", "mail", "--json") == {"healthy": True, "workers": 1, "unserved": []}
    with pytest.raises(CommandError, match="serves the queues 'a', 'b'"):
        queuety("health", "--queues", "a, mail,b")
    register(2, host="there")
    assert "2 live workers" in queuety("health", queues=["a", "mail"])
    with pytest.raises(CommandError, match="No live worker on here serves the queue 'a'"):
        queuety("health", "--queues", "a", "--host", "here")


def test_the_backlog_counts_branches_without_rows_but_not_delayed_or_paused_runs(queuety):
    wide = flows.fan.dispatch({"items": list(range(2000))})
    wide.steps.update(started_us=F("started_us") - 100 * SECOND)
    flows.fan.dispatch({"items": [1, 2, 3]}, delay=3600)
    pause_workflow(flows.single.dispatch())
    flows.mail.dispatch()
    register(1, "idle")
    queues = queuety("stats", "--json")["queues"]
    assert {name: (one["backlog"], one["delayed"], one["workers"]) for name, one in queues.items()} == {
        "default": (2000, 3, 0),
        'ma"il\\': (1, 0, 0),
        "idle": (0, 0, 1),
    }
    assert 100 <= queues["default"]["oldest_wait_seconds"] < 200
    assert queuety("stats").splitlines()[1].split()[:3] == ["default", "2,000", "3"]
    assert list(queuety("stats", "--json", "--queues", "other")["queues"]) == ["other"]


def test_throughput_counts_the_last_minute_only(queuety, signal_log):
    flows.fan.dispatch({"items": [1, 2, 3, "no"]})
    drain()
    assert (default(queuety)["succeeded_last_minute"], default(queuety)["failed_last_minute"]) == (3, 1)
    Step.every.update(started_us=F("started_us") - 600 * SECOND)
    Job.objects.filter(index__lt=2).update(finished_us=F("finished_us") - 300 * SECOND)
    assert (default(queuety)["succeeded_last_minute"], default(queuety)["failed_last_minute"]) == (1, 1)


def test_prometheus_format(queuety):
    flows.mail.dispatch()
    register(1)
    lines = queuety("stats", "--prometheus").splitlines()
    assert lines[:8] == [
        "# HELP queuety_workers Live workers.",
        "# TYPE queuety_workers gauge",
        "queuety_workers 1",
        "# HELP queuety_queue_backlog Jobs that are due and have not started.",
        "# TYPE queuety_queue_backlog gauge",
        'queuety_queue_backlog{queue="default"} 0',
        r'queuety_queue_backlog{queue="ma\"il\\"} 1',
        "# HELP queuety_queue_delayed Jobs that wait for a dispatch delay or a backoff.",
    ]
    assert len(lines) == 3 + 4 * len(default(queuety))


def test_a_real_worker_shows_with_its_running_and_backed_off_jobs(queuety, worker, probe):
    flows.holding.dispatch({"items": [1, 2]})
    flows.backing_off.dispatch({"items": [1, 2, 3]})
    running = worker()
    probe.wait_for("held", count=2)
    wait_until(lambda: default(queuety)["delayed"] == 3)
    found = default(queuety)
    assert (found["backlog"], found["running"], found["workers"], found["oldest_wait_seconds"]) == (0, 2, 1, 0)
    assert queuety("health", "--queues", "any")
    probe.open()
    assert running.stop() == 0
    with pytest.raises(CommandError, match="no live worker"):
        queuety("health")

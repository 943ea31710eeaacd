"""Workers on several hosts share one PostgreSQL, and the network fails."""

import os
from unittest import mock

import dj_database_url
import pytest
from django.core.management import call_command
from django.db import connection

from devtools.postgres import Postgres
from django_queuety import workflow
from django_queuety.models import Attempt, Worker, Workflow
from tests.chaos.network import Network
from tests.support import Probe, wait_until
from tests.support.invariants import check_invariants

pytestmark = pytest.mark.postgresql


def name_the_host(state, item, index):
    probe, host = Probe.current(), os.environ["QUEUETY_TEST_HOST"]
    probe.note("start", gate=state["gate"], host=host)
    probe.block(state["gate"])
    probe.note("end", gate=state["gate"], host=host)
    return host


flow = workflow("hosts", max_attempts=1).for_each("items", name_the_host, "found")


@pytest.fixture
def lan(transactional_db):
    """A network whose hub runs this test and its database."""
    connection.close()
    with Network() as network, network.on("hub"), Postgres(durable=False, listen=[network.address]) as server:
        location = dj_database_url.parse(server.url(host=network.address))
        with mock.patch.dict(
            connection.settings_dict, {key: location[key] for key in ("NAME", "PASSWORD", "HOST", "PORT")}
        ):
            try:
                call_command("migrate", verbosity=0)
                yield network
                check_invariants()
            finally:
                connection.close()


def hosts_of(run):
    wait_until(lambda: Workflow.objects.filter(pk=run.pk, status="completed").exists(), timeout=60)
    run.refresh_from_db()
    return [entry["output"] for entry in run.state["found"]["results"]]


def test_runs_survive_a_host_that_is_cut_off_and_comes_back(lan, worker, probe, signal_log):
    def start(host):
        lan.add(host)
        with lan.on(host):
            return worker("--threads", 2, queuety={"WORKER_TIMEOUT": 2}, env={"QUEUETY_TEST_HOST": host})

    east, west = start("east"), start("west")
    run = flow.dispatch({"items": [0] * 4, "gate": "first"})
    probe.wait_for("start", count=4)
    assert probe.count("start", host="east") == 2

    # The other host takes over, while this one sits on two results that it cannot record.
    lan.cut("east")
    probe.open("first")
    probe.wait_for("end", host="east", count=2)
    assert hosts_of(run) == ["west"] * 4
    assert list(Attempt.objects.values_list("error_type", "counted")) == [("WorkerLost", False)] * 2
    wait_until(lambda: not Worker.objects.filter(pid=east.pid).exists())

    # It comes back, its late results are refused, and it takes new work.
    assert west.stop() == 0
    lan.mend("east")
    later = flow.dispatch({"items": [0] * 2, "gate": "second"})
    probe.wait_for("start", gate="second", count=2, timeout=60)
    assert hosts_of(run) == ["west"] * 4

    # With nobody to take over, results that wait out a cut are kept. This one lasts until the worker notices it.
    losses = east.log.count("Lost the database")
    lan.cut("east")
    probe.open("second")
    east.wait_for_log("Lost the database", count=losses + 1)
    lan.mend("east")
    assert hosts_of(later) == ["east"] * 2
    assert probe.count("start", gate="second") == 2
    completions = signal_log.filter(signal="workflow_completed").values_list("workflow_id", flat=True)
    assert wait_until(lambda: later.pk in completions.all() and set(completions.all())) == {run.pk, later.pk}

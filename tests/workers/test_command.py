"""The options of `manage.py queuety_worker`."""

import signal
import subprocess
import sys
from collections import Counter

import pytest
from django.core.management import CommandError, call_command

from devtools.postgres import Postgres
from django_queuety import pause_workflow
from django_queuety.models import Worker
from tests.support import wait_until
from tests.support.commands import ROOT, environment
from tests.workers import acts
from tests.workers.scenes import (
    QUICK,
    another_run_completes,
    completed,
    fan_out,
    outputs,
    starts,
    step_of,
    wait_until_gone,
)

SLOW_IMPORT = """
import os, time
if "QUEUETY_TEST_SETTINGS" in os.environ:
    time.sleep(0.8)

def echo(state, item, index):
    return item
"""


def test_defaults_and_the_connection_ceiling_are_logged(manage, probe):
    command = manage("queuety_worker")
    command.wait_ready()
    assert "2 processes with 8 threads and 100 async slots each, on all queues" in command.log
    assert "at most 29 database connections: 20 for handlers" in command.log
    run = fan_out(["gate"] * 20)
    assert sorted(Counter(event["pid"] for event in probe.wait_for("start", 16)).values()) == [8, 8]
    assert step_of(run).running == 16
    probe.open()
    completed(run)


def test_threads_and_async_slots_are_separate_limits(worker, probe):
    worker("--threads", 2, "--async-slots", 3)
    plain, awaited = fan_out(["gate"] * 5), fan_out(["gate"] * 5, acts.async_branch)
    probe.wait_for("start", 5)
    assert (step_of(plain).running, step_of(awaited).running) == (2, 3)
    probe.open()
    assert completed(plain)["succeeded"] == completed(awaited)["succeeded"] == 5


@pytest.mark.parametrize(
    "argument",
    ["--processes=0", "--threads=x", "--async-slots=-1", "--grace=nan", "--grace=-1", "--queues=,", "--max-jobs=1.5"],
)
def test_a_bad_option_is_named(argument):
    with pytest.raises(CommandError, match=f"{argument.split('=')[0]}: must be"):
        call_command("queuety_worker", argument)


def test_it_refuses_to_start_inside_a_transaction(db):
    with pytest.raises(CommandError, match="drain"):
        call_command("queuety_worker")


def test_it_asks_for_migrate(worker, tmp_path):
    command = worker(ready=False, database_url=f"sqlite:///{tmp_path / 'empty.sqlite3'}")
    assert command.wait() == 1
    assert "manage.py migrate" in command.log and "Traceback" not in command.log


@pytest.mark.postgresql
def test_it_waits_for_its_database_unless_it_is_a_burst_or_is_stopped(worker, manage):
    with Postgres(durable=False) as server:
        url = server.create_database("late")
        assert manage("migrate", database_url=url).wait() == 0
        server.stop()
        patient, stopped = (worker(ready=False, database_url=url) for _ in range(2))
        burst = worker("--burst", ready=False, database_url=url)
        assert burst.wait() == 1 and "Cannot use database 'default'" in burst.log
        for command in (patient, stopped):
            command.wait_for_log("Waiting for the database.")
        assert stopped.stop() == 0
        server.start()
        patient.wait_ready()
        assert patient.log.count("Waiting for the database.") == 1
        assert patient.stop() == 0
    assert "Traceback" not in patient.log + stopped.log + burst.log


def test_it_waits_for_the_folder_of_a_sqlite_database_and_then_asks_for_migrate(worker, tmp_path):
    url = f"sqlite:///{tmp_path / 'mount' / 'db.sqlite3'}"
    patient, stopped = (worker(ready=False, database_url=url) for _ in range(2))
    for command in (patient, stopped):
        command.wait_for_log("Waiting for the database.")
    stopped.signal_group(signal.SIGINT)
    assert stopped.wait() == 0 and "Traceback" not in stopped.log
    (tmp_path / "mount").mkdir()
    assert patient.wait() == 1 and "manage.py migrate" in patient.log


def test_burst_runs_what_is_due_in_its_queues_and_exits(worker, signal_log):
    due = [fan_out(["nap"] * 3, queue="a"), fan_out(["fail_once"], queue="b", max_attempts=2)]
    paused = pause_workflow(fan_out(["ok"], queue="a"))
    left = [paused, fan_out(["ok"]), fan_out(["ok"], queue="a", delay=3600)]
    command = worker("--burst", "--queues", "a, b", ready=False)
    assert command.wait() == 0
    assert [run.wait(0).status for run in due] == ["completed", "completed"]
    assert [step_of(run).claims for run in left] == [0, 0, 0]
    assert signal_log.filter(signal="workflow_completed").count() == 2
    assert not Worker.objects.exists()


def test_burst_waits_for_turns_under_a_rate_limit(worker):
    run = fan_out(["ok"] * 4, rate_limit="4/s")
    assert worker("--burst", ready=False).wait() == 0
    assert run.wait(0).status == "completed"


def test_burst_finishes_the_work_of_a_dead_worker(worker, probe):
    run = fan_out(["gate"])
    first = worker(queuety=QUICK)
    probe.wait_for("start")
    first.kill()
    probe.open()
    assert worker("--burst", ready=False, queuety=QUICK).wait() == 0
    assert run.wait(0).status == "completed"


def test_max_jobs_replaces_the_process_and_repeats_nothing(worker, probe):
    command = worker("--max-jobs", 4)
    run = fan_out(["ok"] * 10)
    completed(run)
    assert starts(probe, run) == Counter(range(10))
    by_process = Counter(event["pid"] for event in probe.events("start"))
    assert max(by_process.values()) <= 4
    wait_until_gone([pid for pid, count in by_process.items() if count == 4])
    assert command.alive


def test_max_jobs_makes_progress_when_the_import_is_slow(worker, deploy):
    worker("--max-jobs", 1, env=deploy("only", SLOW_IMPORT))
    assert outputs(fan_out([1], deploy.load("only").echo)) == [1]


def test_max_memory_replaces_the_process_once_its_jobs_end(worker, probe):
    command = worker("--max-memory-mb", 250)
    run = fan_out(["gate", "swell"])
    command.wait_for_log("Replacing process")
    another_run_completes()
    probe.open()
    completed(run)
    assert starts(probe, run) == {0: 1, 1: 1}
    wait_until_gone([probe.events("start")[0]["pid"]])


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_settings_option_reaches_the_children(transactional_db, tmp_path, method):
    (tmp_path / "chosen.py").write_text(
        f"import multiprocessing\nfrom tests.settings import *\nmultiprocessing.set_start_method({method!r}, True)\n"
    )
    env = environment()
    del env["DJANGO_SETTINGS_MODULE"]
    run = fan_out(["query"])
    options = ["--burst", "--processes=1", "--settings=chosen", f"--pythonpath={tmp_path}"]
    subprocess.run([sys.executable, "-m", "django", "queuety_worker", *options], cwd=ROOT, env=env, check=True)
    assert run.wait(0).status == "completed"


def test_a_worker_is_listed_while_it_lives(worker):
    command = worker("--queues", "a,b", "--threads", 3)
    row = wait_until(Worker.objects.first)
    assert (row.pid, row.queues, row.processes, row.threads) == (command.pid, ["a", "b"], 1, 3)
    assert command.stop() == 0
    assert not Worker.objects.exists()

"""What only a real process shows: exit codes, Django's own options, signals, pipes and terminals."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from devtools.postgres import Postgres
from django_queuety import cancel_workflow
from django_queuety.models import Workflow
from tests.commands import flows
from tests.support.commands import ROOT, environment

QUEUETY = [sys.executable, "manage.py", "queuety"]


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        ([], 2, "required: SUBCOMMAND"),
        (["status", "abc"], 2, "a run's id"),
        (["prune", "--older-than", "30"], 2, "needs a unit, such as 30d"),
        (["retry", "987654"], 1, "does not exist"),
        (["dispatch", "tests.commands.flows.single", "--state-file", "\x1b[2J\nx"], 1, "Cannot read \\x1b[2J x"),
        (["health"], 1, "no live worker"),
    ],
)
def test_a_mistake_gets_one_line_and_an_exit_code(manage, arguments, code, complaint):
    command = manage("queuety", *arguments)
    assert command.wait() == code
    [line] = command.log.splitlines()
    assert complaint in line


@pytest.mark.parametrize("where", [0, 1])
def test_django_s_options_work_before_and_after_the_subcommand(manage, where):
    arguments = ["dispatch", "tests.commands.flows.single"]
    arguments[where * 2 : where * 2] = ["--settings", "tests.settings", "-v", "0", "--no-color", "--skip-checks"]
    command = manage("queuety", *arguments, env={"DJANGO_SETTINGS_MODULE": "no.such.settings"})
    assert (command.wait(), command.log) == (0, "")
    assert Workflow.objects.count() == 1


def test_missing_tables_and_an_unusable_database_are_told_apart(manage, tmp_path):
    empty = manage("queuety", "list", database_url=f"sqlite:///{tmp_path}/empty.sqlite3")
    absent = manage("queuety", "health", database={"NAME": str(tmp_path / "no" / "db")[-60:]})
    for command, complaint in ((empty, "Run `manage.py migrate` first"), (absent, "Cannot use database 'default'")):
        assert command.wait() == 1
        [line] = command.log.splitlines()
        assert complaint in line


def test_watch_follows_a_run_to_its_end(manage, worker, probe):
    run = flows.holding.dispatch({"items": [1, 2, 3]})
    watchers = [manage("queuety", "status", run.pk, "--watch", *extra) for extra in ([], [], ["--json"])]
    text, interrupted, script = watchers
    text.wait_for_log("] 0/3 hold | No worker is serving")
    interrupted.wait_for_log("] 0/3 hold")
    interrupted.signal(signal.SIGINT)
    assert interrupted.wait() == 130 and "Traceback" not in interrupted.log
    probe.open()
    worker()
    assert text.wait() == script.wait() == 0
    assert f"#] 3/3 hold\nRun {run.pk} (holding) is completed." in text.log and "\x1b" not in text.log
    assert json.loads(script.log)["status"] == "completed"


@pytest.mark.postgresql
def test_watch_outlasts_a_restart_but_nothing_starts_without_the_database(manage):
    with Postgres(durable=False) as server:
        there = {"database_url": server.create_database("watched")}
        assert manage("migrate", "django_queuety", **there).wait() == 0
        assert manage("queuety", "dispatch", "tests.commands.flows.single", **there).wait() == 0
        watcher = manage("queuety", "status", 1, "--watch", **there)
        watcher.wait_for_log("] 0/1 echo")
        server.stop()
        watcher.wait_for_log("The database does not answer.")
        for late in [manage("queuety", "status", 1, "--watch", **there), manage("queuety_worker", "--burst", **there)]:
            assert late.wait() == 1 and "Cannot use database" in late.log
        server.start()
        assert manage("queuety", "cancel", 1, **there).wait() == watcher.wait() == 0
    assert watcher.log.count("does not answer") == 1 and "is cancelled" in watcher.log


def test_on_a_terminal_the_bar_fits_one_line_and_is_redrawn(transactional_db):
    run = flows.single.dispatch()
    screen, device = pty.openpty()
    env = environment(env={"COLUMNS": "50"})
    with subprocess.Popen([*QUEUETY, "status", str(run.pk), "--watch"], cwd=ROOT, env=env, stdout=device) as watcher:
        os.close(device)
        try:
            shown = os.read(screen, 4096)
        finally:
            cancel_workflow(run)
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    first, *_, last = shown.decode().split("\r\x1b[K")
    assert watcher.returncode == 0 and len(first) == 49 and "\n" not in first and "is cancelled" in last


def test_a_closed_pipe_and_an_ascii_locale_give_no_traceback(manage):
    flows.single.dispatch()
    narrow = manage("queuety", "list", env={"PYTHONIOENCODING": "ascii"})
    reader, writer = os.pipe()
    os.close(reader)
    piped = subprocess.run([*QUEUETY, "list"], cwd=ROOT, env=environment(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (piped.returncode, piped.stderr) == (141, b"")
    assert narrow.wait() == 0 and "No worker is serving" in narrow.log

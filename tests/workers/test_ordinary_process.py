"""What works in a management command works in a handler, however the worker was started."""

import atexit
import logging
import logging.handlers
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from django.conf import settings
from django.db import connection
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from tests.app.models import Account
from tests.support import Probe
from tests.support.commands import ROOT
from tests.workers import acts
from tests.workers.scenes import another_run_completes, fan_out, outputs, subprocesses, wait_until_gone


def label(number):
    return f"{Account.__name__} {number}"


def use_pools(state, item, index):
    # Where Python does not fork by default, a command's pool needs this too.
    forking = None if multiprocessing.get_all_start_methods()[0] == "fork" else multiprocessing.get_context("fork")
    with (forking or multiprocessing).Pool(2) as pool:
        first = pool.map(label, [1, 2])
    with ProcessPoolExecutor(2, mp_context=forking) as executor:
        return first + list(executor.map(label, [3]))


def test_a_handler_can_use_process_pools(worker):
    command = worker()
    assert outputs(fan_out([0], use_pools)) == [["Account 1", "Account 2", "Account 3"]]
    assert command.stop() == 0
    assert "Traceback" not in command.log


CONFIGURED_SETTINGS = """
from configurations import Configuration
from tests import settings as usual

own = {name: value for name, value in vars(usual).items() if name.isupper()}
Usual = type(Configuration)("Usual", (Configuration,), own)

class Chosen(Usual):
    FLAVOUR = "chosen"
"""

CONFIGURED_MANAGE = """
import os, sys

def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = "configured"
    os.environ.setdefault("DJANGO_CONFIGURATION", "Usual")
    sys.set_up_in_main = True
    from configurations.management import execute_from_command_line
    execute_from_command_line(sys.argv)

if __name__ == "__main__":
    main()
"""

# None of these has a guard, so a child that ran it again would print again.
CALLED = "import django.core.management as m; m.call_command('queuety_worker', burst=True, processes=1)"
SCRIPTS = {
    "call_command": f"import django; django.setup(); {CALLED}",
    "settings.configure": (
        "import os, django, tests.settings as usual; del os.environ['DJANGO_SETTINGS_MODULE']\n"
        "own = {name: value for name, value in vars(usual).items() if name.isupper()}\n"
        f"from django.conf import settings; settings.configure(**own, FLAVOUR='chosen'); django.setup(); {CALLED}"
    ),
    "a made-up command line": (
        "import sys, django.core.management as m\n"
        "m.execute_from_command_line([sys.argv[0], 'queuety_worker', '--burst', '--processes=1'])"
    ),
}


def surroundings(state, item, index):
    acts.query()
    return {
        "flavour": getattr(settings, "FLAVOUR", None),
        "set up in main": hasattr(sys, "set_up_in_main"),
        "optimised": sys.flags.optimize,
        "leaked": "QUEUETY_CHILD" in os.environ,
    }


def seen_under(manage, folder, *program):
    run = fan_out([0], surroundings)
    command = manage(program=program, env={"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "PYTHONDONTWRITEBYTECODE": "1"})
    assert command.wait() == 0 and "Traceback" not in command.log
    [seen] = outputs(run)
    assert not seen["leaked"]
    return seen, command.log


def test_a_manage_py_that_sets_things_up_in_main(manage, tmp_path):
    (tmp_path / "configured.py").write_text(CONFIGURED_SETTINGS)
    (script := tmp_path / "manage.py").write_text(CONFIGURED_MANAGE)
    arguments = ["queuety_worker", "--burst", "--processes=1", "--configuration=Chosen"]
    seen, _ = seen_under(manage, tmp_path, sys.executable, "-O", script, *arguments)
    assert (seen["flavour"], seen["set up in main"], seen["optimised"]) == ("chosen", True, 1)
    seen, _ = seen_under(manage, tmp_path, sys.executable, script, "shell", "--configuration=Chosen", "-c", CALLED)
    assert seen["flavour"] == "chosen"


def test_django_admin_with_settings_and_pythonpath(manage, tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    (folder / "chosen.py").write_text("from tests.settings import *\nFLAVOUR = 'chosen'\n")
    arguments = ["queuety_worker", "--burst", "--processes=1", "--settings=chosen", f"--pythonpath={folder}"]
    seen, _ = seen_under(manage, tmp_path, Path(sys.executable).with_name("django-admin"), *arguments)
    assert seen["flavour"] == "chosen"


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_script_that_starts_a_worker_is_not_run_again(manage, tmp_path, kind):
    (script := tmp_path / "script.py").write_text(f"print('The script runs.')\n{SCRIPTS[kind]}")
    seen, log = seen_under(manage, tmp_path, sys.executable, script)
    assert log.count("The script runs.") == 1
    assert seen["flavour"] == ("chosen" if kind == "settings.configure" else None)


def test_settings_that_cannot_reach_a_child_are_named(manage, tmp_path):
    source = SCRIPTS["settings.configure"].replace("'chosen'", "lambda: 0")
    command = manage(program=(sys.executable, "-c", source))
    assert command.wait() == 1
    assert "cannot be given FLAVOUR" in command.log


PARALLEL_SETTINGS = """
from tests.settings import *
DATABASES["default"]["TEST"] = {{"NAME": {name!r}}}
"""

PARALLEL_TESTS = """
import multiprocessing
from django.core.management import call_command
from django.test import TransactionTestCase
from tests.workers import acts, scenes

class First(TransactionTestCase):
    def test_burst(self):
        self.assertTrue(multiprocessing.current_process().daemon)
        run = scenes.fan_out([type(self).__name__], acts.echo)
        call_command("queuety_worker", burst=True, processes=1)
        self.assertEqual(run.wait(0).status, "completed")

class Second(First):
    pass
"""


def test_a_burst_in_djangos_parallel_test_runner(manage, tmp_path):
    name = str(tmp_path / "test.sqlite3") if connection.vendor == "sqlite" else "parallel"
    (tmp_path / "parallel_settings.py").write_text(PARALLEL_SETTINGS.format(name=name))
    (tmp_path / "parallel_tests.py").write_text(PARALLEL_TESTS)
    options = ["--parallel=2", "--noinput", "--settings=parallel_settings", f"--pythonpath={tmp_path}"]
    command = manage("test", "parallel_tests", *options)
    assert command.wait(100) == 0 and "Ran 2 tests" in command.log


class ProbeExporter(SpanExporter):
    def export(self, spans):
        for span in spans:
            Probe.current().note("exported", name=span.name)
        return SpanExportResult.SUCCESS


def buffer_things(state, item, index):
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(ProbeExporter(), schedule_delay_millis=10**7))
    provider.get_tracer(__name__).start_span("work").end()
    buffered = logging.getLogger("buffered")
    buffered.addHandler(logging.handlers.MemoryHandler(100, target=logging.StreamHandler()))
    buffered.warning("A buffered line.")
    atexit.register(Probe.current().note, "hook")
    acts.spawn()
    if item == "leaves a thread":
        threading.Thread(target=acts.hang, daemon=False).start()
    if item == "has a hook that hangs":
        atexit.register(acts.hang)
    return os.getpid()


@pytest.mark.parametrize(
    ("options", "item"),
    [(["--grace", 0], "is tidy"), (["--max-jobs", 1], "is tidy"), ([], "leaves a thread")],
    ids=["stop", "recycle", "stop with a thread left"],
)
def test_exit_hooks_run(worker, probe, options, item):
    command = worker(*options)
    pids = outputs(fan_out([item], buffer_things))
    if "--max-jobs" not in options:
        assert command.stop() == 0
    wait_until_gone([*pids, *subprocesses(probe)])
    assert (probe.count("hook"), probe.count("exported", name="work")) == (1, 1)
    assert "A buffered line." in command.log
    assert "WARNING" not in command.log and "Traceback" not in command.log


def test_an_exit_hook_that_hangs_holds_nothing_up_and_is_ended(worker, probe):
    command = worker("--max-jobs", 1)
    pids = outputs(fan_out(["has a hook that hangs"], buffer_things))
    another_run_completes()
    assert command.stop() == 0
    wait_until_gone([*pids, *subprocesses(probe)])
    assert "its exit hooks have taken 5 s" in command.log

"""Real `manage.py` subprocesses on the test database."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import dj_database_url
import psutil
from django.conf import settings as django_settings
from django.db import connection

from tests.support.waiting import PATIENCE, wait_until

ROOT = Path(__file__).resolve().parents[2]
READY = "Worker ready"


def environment(*, queuety=None, settings=None, database_url=None, database=None, env=None):
    """The environment in which `manage.py` uses the test's database and QUEUETY setting.

    queuety: keys to add to QUEUETY.
    settings: whole settings to replace; JSON values only.
    database_url: another database in place of the test's.
    database: keys to add to DATABASES["default"], such as OPTIONS.
    env: variables to add.
    """
    if database_url:
        default = dj_database_url.parse(database_url)
    else:
        default = {key: connection.settings_dict[key] for key in ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT")}
    overrides = {
        "DATABASES": {"default": {**default, **(database or {})}},
        "QUEUETY": {**getattr(django_settings, "QUEUETY", {}), **(queuety or {})},
        **(settings or {}),
    }
    return {
        **os.environ,
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "QUEUETY_TEST_SETTINGS": json.dumps(overrides),
        "PYTHONUNBUFFERED": "1",
        **(env or {}),
    }


def is_running(process):
    """Whether a pid or a psutil.Process is alive. A zombie is not: in a container, nothing may reap orphans."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Command:
    """One `manage.py` command in a session of its own, with both output streams in `log`.

    `program` is the command line to use in place of `python manage.py`.
    """

    def __init__(self, arguments, log_path, *, program=(sys.executable, "manage.py"), **options):
        self.arguments = [str(argument) for argument in arguments]
        self._log_path = log_path
        self._seen = set()
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*program, *self.arguments],
                cwd=ROOT,
                env=environment(**options),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self.process.pid
        self._handle = psutil.Process(self.pid)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    @property
    def alive(self):
        return self.process.poll() is None

    def children(self):
        """Its living descendants, as psutil processes, with those seen earlier that have since been orphaned."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(self._handle.children(recursive=True))
        return [child for child in self._seen if is_running(child)]

    def wait_for_log(self, text, count=1, timeout=PATIENCE):
        wait_until(lambda: not self.alive or self.log.count(text) >= count, timeout, lambda: f"{text!r} in\n{self.log}")
        assert self.log.count(text) >= count, f"Exited with {self.process.returncode} before {text!r}:\n{self.log}"

    def wait_ready(self):
        self.wait_for_log(READY)

    def wait(self, timeout=PATIENCE):
        """Return the exit status."""
        wait_until(lambda: not self.alive, timeout, lambda: f"the command to exit. Its log:\n{self.log}")
        return self.process.returncode

    def signal(self, number):
        """Signal the parent process alone."""
        self.children()
        self.process.send_signal(number)

    def signal_group(self, number):
        """Signal its process group, as a terminal does on Ctrl-C."""
        self.children()
        os.killpg(self.pid, number)

    def signal_all(self, number):
        """Signal it and every descendant, whatever their group."""
        for process in (self._handle, *self.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def stop(self, timeout=PATIENCE):
        """Send SIGTERM and return the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def freeze(self):
        self.signal_all(signal.SIGSTOP)

    def thaw(self):
        self.signal_all(signal.SIGCONT)

    def kill(self):
        """SIGKILL it and all its descendants, and return once they are gone."""
        self.freeze()  # So that none starts another process meanwhile.
        self.signal_all(signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: not self.children(), message="the command's children to die")

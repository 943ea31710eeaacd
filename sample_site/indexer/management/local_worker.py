import contextlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Self

from django.conf import settings
from django.core.management import CommandError

from django_queuety import InvalidTransition, approve_workflow
from django_queuety.models import Workflow


class LocalWorker:
    """A real `queuety_worker` that lasts as long as the `with` block. Its log is shown only if it dies."""

    def __enter__(self) -> Self:
        # So that these unwind the block, as Ctrl-C does.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        self._log = tempfile.TemporaryFile("a+", errors="replace")
        self._process = subprocess.Popen(
            [sys.executable, "-m", "django", "queuety_worker", "--grace", "5"],
            cwd=settings.BASE_DIR,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            process_group=0,  # Ctrl-C and our SIGTERM together would count as two requests, and skip the grace.
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        self._process.wait()
        self._log.close()

    def check(self) -> None:
        if self._process.poll() is not None:
            self._log.seek(0)
            raise CommandError(f"The worker exited with status {self._process.returncode}:\n{self._log.read()[-4000:]}")


def awaits_approval(run: Workflow) -> bool:
    return run.steps.filter(kind="approval", status="running").exists()


def follow(run: Workflow, worker: LocalWorker | None) -> Iterator[None]:
    """Yield ten times a second until the run has ended or waits for approval, and once more after that."""
    while run.is_live and not awaits_approval(run):
        if worker:
            worker.check()
        with contextlib.suppress(TimeoutError):
            run.wait(timeout=0.1)
        yield
    yield


def approve(run: Workflow, by: str, worker: LocalWorker | None) -> None:
    """Approve the run if it waits for that, and follow it to its end."""
    with contextlib.suppress(InvalidTransition):  # It has failed, or somebody else has decided.
        approve_workflow(run, by=by)
    for _ in follow(run, worker):
        pass

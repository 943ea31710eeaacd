"""Which child processes a worker has: starting them, standing in for blocked ones, and seeing them out."""

import logging
import selectors
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

from django_queuety.exceptions import QueuetyError
from django_queuety.units import SECOND, monotonic_us
from django_queuety.worker import janitor
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.launch import Launcher
from django_queuety.worker.process import ChildProcess
from django_queuety.worker.protocol import Exit

logger = logging.getLogger("django_queuety")

_RESPAWN_US = SECOND  # After a child that died before it was ready.
_EXIT_HOOKS_US = 5 * SECOND


class _Leaver(NamedTuple):
    """A child that has no jobs left, and is running its exit hooks."""

    child: ChildProcess
    subprocesses: list[psutil.Process]  # Once it has gone, those outside its group could not be found.
    kill_at_us: int


class Roster:
    def __init__(self, config: WorkerConfig, selector: selectors.BaseSelector) -> None:
        self.children: list[ChildProcess] = []
        self.started = False  # Its first children have all become ready.
        self.closed = False  # It starts nothing more. A signal handler may set this.
        self._config = config
        self._selector = selector
        self._launcher = Launcher(config)
        self._leavers: list[_Leaver] = []
        self._spawn_after_us = monotonic_us()
        self._janitor = subprocess.Popen(
            [sys.executable, "-P", janitor.__file__], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def pids(self) -> list[int]:
        """Of every process that it has, those on their way out included."""
        return [child.pid for child in self.children] + [leaver.child.pid for leaver in self._leavers]

    def solos(self) -> list[ChildProcess]:
        return [child for child in self.children if child.solo and not child.retiring]

    def note_ready(self, child: ChildProcess) -> None:
        child.ready = True
        self.started = self.started or all(other.ready for other in self.children)

    def replenish(self, now: int, suspects: int) -> None:
        """Keep `--processes` children serving, and start one more for each suspect that waits for its own."""
        places = self._config.processes
        regulars = [child for child in self.children if not child.solo and not child.retiring]
        # The places go to those that can work. A blocked child is still of more use than one that is starting.
        regulars.sort(key=lambda child: (not child.ready, child.is_blocked, child.spare))
        for position, child in enumerate(regulars):
            child.spare = position >= places
        if self.closed or now < self._spawn_after_us:
            return
        stand_ins = min(sum(child.is_blocked for child in regulars), places)
        for count in range(len(regulars), places + stand_ins):
            if count >= places:
                logger.info("Starting a process to stand in for one that is blocked.")
            self._spawn(now, solo=False)
        if suspects:
            solos = self.solos()
            for _ in range(min(suspects - sum(not child.ready for child in solos), places - len(solos))):
                self._spawn(now, solo=True)

    def failed_to_start(self, how: str) -> None:
        if self.closed:  # The signal may have reached it too, before it could ignore it.
            return
        if not self.started:
            raise QueuetyError(f"A worker process {how} before it was ready.")
        logger.error("A worker process %s before it was ready. Trying again.", how)
        self._spawn_after_us = monotonic_us() + _RESPAWN_US

    def send(self) -> None:
        for child in self.children:
            child.send()
            if child.channel.backlog != child.is_watched_for_room:
                child.is_watched_for_room = child.channel.backlog
                events = selectors.EVENT_READ | (selectors.EVENT_WRITE if child.channel.backlog else 0)
                self._selector.modify(child.channel.socket, events, child)

    def kill(self, child: ChildProcess) -> str:
        """Says how it ended. Its socket stays open, for the caller to read to the end and close."""
        self._strike_off(child)
        return self._reap(child)

    def dismiss(self, child: ChildProcess, now: int) -> None:
        """Let a child that has no jobs exit as a command does, within a bound. Nobody waits for it meanwhile."""
        self._strike_off(child)
        self._leavers.append(_Leaver(child, child.subprocesses(), now + _EXIT_HOOKS_US))
        child.outbox.append(Exit())
        child.send()

    def see_out(self, now: int) -> None:
        for leaver in list(self._leavers):
            if not leaver.child.is_alive():
                self._clear_up(leaver)
            elif now >= leaver.kill_at_us:
                logger.warning(
                    "Process %s is killed, because its exit hooks have taken %d s.",
                    leaver.child.pid,
                    _EXIT_HOOKS_US // SECOND,
                )
                self._clear_up(leaver)

    def kill_leavers(self) -> None:
        for leaver in list(self._leavers):
            self._clear_up(leaver)

    def dismiss_janitor(self) -> None:
        self._janitor.communicate()

    def _spawn(self, now: int, *, solo: bool) -> None:
        try:
            child = ChildProcess(self._launcher.launch(), max_jobs=self._config.max_jobs, solo=solo, now=now)
        except OSError as error:
            self.failed_to_start(f"could not be started: {error}")
            return
        self._tell_janitor(f"+{child.pid}")
        self._selector.register(child.channel.socket, selectors.EVENT_READ, child)
        self.children.append(child)

    def _strike_off(self, child: ChildProcess) -> None:
        self._selector.unregister(child.channel.socket)
        self.children.remove(child)

    def _clear_up(self, leaver: _Leaver) -> None:
        self._reap(leaver.child)
        for process in leaver.subprocesses:
            with suppress(psutil.Error):
                process.kill()
        leaver.child.channel.socket.close()
        self._leavers.remove(leaver)

    def _reap(self, child: ChildProcess) -> str:
        how = child.kill()
        self._tell_janitor(f"-{child.pid}")
        return how

    def _tell_janitor(self, line: str) -> None:
        assert self._janitor.stdin is not None
        with suppress(OSError):
            self._janitor.stdin.write(f"{line}\n".encode())

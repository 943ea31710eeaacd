"""A worker's life: start, the loop, and the ways to stop."""

import gc
import logging
import os
import selectors
import socket
import threading
from contextlib import suppress

from django.db import Error

from django_queuety.engine import presence
from django_queuety.units import SECOND, monotonic_us, to_us
from django_queuety.vocabulary import Pool
from django_queuety.worker import connections, log, timeouts
from django_queuety.worker.bookkeeper import Bookkeeper
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.janitor import catching_stop_signals, kill_tree
from django_queuety.worker.process import ChildProcess

logger = logging.getLogger("django_queuety")

_NAP_US = SECOND // 4
_TIMED_NAP_US = SECOND // 50  # While a job has a timeout.
_LAST_WORDS_SECONDS = 5.0  # For handing jobs back once the grace is over.
_HURRIED_SECONDS = 1.5
_OBJECTS_PER_COLLECTION = 50_000  # A tick makes thousands of rows that are gone by its end, so a sweep would find none.
_ECHO_US = SECOND // 20  # A wrapper such as `timeout` or `uv run` passes on a signal that the worker also gets itself.


class Coordinator:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._identity = presence.Identity(
            config.id,
            socket.gethostname()[:255],
            os.getpid(),
            config.queues,
            config.processes,
            config.threads,
            config.async_slots,
        )
        # Selectors with kernel state wake a millisecond late, and cannot forget a descriptor that was closed.
        self._selector = selectors.SelectSelector()
        self._bell, self._ear = socket.socketpair()
        self._kill_at_us: int | None = None  # Set once it has been told to stop.
        self._signalled_us: int | None = None
        self._hurried = False  # It has been told twice.
        self._exit_timers: list[threading.Timer] = []

    def run(self) -> None:
        connections.tune(self._config.id)
        gc.freeze()  # What start-up made stays, so the collector need not walk it again and again.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        self._selector.register(self._ear, selectors.EVENT_READ)
        self._books = books = Bookkeeper(self._config, self._identity, self._selector)
        with self._bell, self._ear, self._selector, catching_stop_signals(self._on_signal):
            try:
                self._loop()
            finally:
                books.supervisor.kill_all()
                books.supervisor.roster.dismiss_janitor()
                if not books.reports:
                    with suppress(Error):
                        presence.leave(books.session, self._identity.id)
                books.disconnect()
                books.log.summarise(everything=True)
                for timer in self._exit_timers:
                    timer.cancel()
        logger.info("Worker stopped.")

    def _loop(self) -> None:
        books, supervisor = self._books, self._books.supervisor
        announced = False
        while True:
            if self._kill_at_us is not None:
                self._wind_down(self._kill_at_us)
            supervisor.tend()
            books.work()
            if self._kill_at_us is not None and books.stopping and not supervisor.roster.pids():
                if not books.reports:
                    return
                if monotonic_us() > self._kill_at_us + to_us(_LAST_WORDS_SECONDS):
                    logger.warning("Cannot record the last results. Other workers will run those jobs again.")
                    return
            if supervisor.roster.started and not announced:
                announced = True
                self._announce()
            if self._config.burst and announced and self._kill_at_us is None and books.is_drained():
                logger.info("Nothing is due or running. Jobs that wait for a delay or a backoff are left for later.")
                self._kill_at_us = monotonic_us() + to_us(self._config.grace)
                continue
            self._wait()

    def _wait(self) -> None:
        supervisor = self._books.supervisor
        nap = _TIMED_NAP_US if self._books.stopping or any(map(timeouts.is_timed, supervisor.parts())) else _NAP_US
        timeout = max(0, min(nap, self._books.due_us() - monotonic_us())) / SECOND
        # Take all that the children have sent, so that one transaction records it.
        for _ in range(64):
            heard = False
            for key, _ in self._selector.select(timeout):
                if isinstance(key.data, ChildProcess):
                    supervisor.hear(key.data)
                    heard = True
                elif key.fileobj is self._ear:
                    self._ear.recv(64)
            if not heard:
                return
            timeout = 0

    def _announce(self) -> None:
        config = self._config
        handlers = config.processes * (config.threads + config.sync_threads)
        receivers = config.processes * config.slots[Pool.SIGNAL]
        logger.info(
            "Worker ready: %s with %s and %s each, on %s. "
            "It opens at most %d database connections: %d for handlers, %d for signal receivers and 1 of its own.",
            log.counted(config.processes, "process"),
            log.counted(config.threads, "thread"),
            log.counted(config.async_slots, "async slot"),
            f"queues {', '.join(config.queues)}" if config.queues else "all queues",
            handlers + receivers + 1,
            handlers,
            receivers,
        )

    def _wind_down(self, kill_at_us: int) -> None:
        books = self._books
        if not books.stopping:
            books.stopping = True
            books.supervisor.close()
            books.hurry()
            if any(books.supervisor.parts()):
                logger.info(
                    "Stopping. Running jobs have %g s to finish; a second signal stops them now.", self._config.grace
                )
        if monotonic_us() >= kill_at_us:
            if jobs := sum(len(part.pending) for part in books.supervisor.parts()):
                logger.warning("Stopping now, and handing back %s at no cost in attempts.", log.counted(jobs, "job"))
            if self._hurried:
                books.supervisor.kill_all()
            else:
                books.supervisor.kill_busy()

    def _on_signal(self, number: int, frame: object) -> None:
        now, first = monotonic_us(), self._kill_at_us is None
        if self._signalled_us is not None and now - self._signalled_us < _ECHO_US:
            return
        self._signalled_us, self._hurried = now, not first
        self._books.supervisor.roster.closed = True
        self._kill_at_us = now + (to_us(self._config.grace) if first else 0)
        # The loop may be stuck on a database that does not answer.
        timer = threading.Timer(
            self._config.grace + 2 * _LAST_WORDS_SECONDS if first else _HURRIED_SECONDS, self._abort
        )
        timer.daemon = True
        timer.start()
        self._exit_timers.append(timer)
        self._bell.send(b"!")

    def _abort(self) -> None:
        for pid in self._books.supervisor.roster.pids():
            kill_tree(pid)
        logger.warning("The database does not answer. Other workers will run this one's jobs again.")
        os._exit(0)

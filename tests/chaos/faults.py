"""What goes wrong in a storm: one thread torments each worker, and one the database."""

import contextlib
import itertools
import random
import signal
import threading
import time
from collections import Counter

import psutil

from tests.support.commands import READY, Command
from tests.support.waiting import wait_until

WORKER_TIMEOUT = 2
_PATIENCE = 120


class Tormentor(threading.Thread):
    """Strikes at seeded intervals until `calm` is set, and leaves its victim working."""

    least = 1  # A storm lasts until it has struck this often.
    first_rest, rest = 3, (1, 6)  # Seconds before the first strike, and between the others.

    def __init__(self, seed, calm):
        super().__init__(daemon=True)
        self.random, self.calm = random.Random(seed), calm
        self.struck, self.error = Counter(), None

    def run(self):
        try:
            for fault in itertools.cycle(self.faults()):
                if self.calm.wait(self.random.uniform(*self.rest) if self.struck else self.first_rest):
                    return
                fault()
                self.struck[fault.__name__.replace("_", " ")] += 1
        except Exception as error:
            self.error = error


class DatabaseTormentor(Tormentor):
    first_rest, rest = 10, (10, 30)  # After the first freezes: in an outage, no worker takes another's jobs.

    def __init__(self, seed, calm, server):
        super().__init__(seed, calm)
        self.server = server

    def faults(self):
        return [self.crash_postgresql, self.drop_connections, self.stop_postgresql]

    def crash_postgresql(self):
        self.server.restart(immediate=True)

    def stop_postgresql(self):
        self.server.stop()
        time.sleep(1.5 * WORKER_TIMEOUT)
        self.server.start()

    def drop_connections(self):
        with self.server.connect() as connection:
            connection.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'chaos'")


class WorkerTormentor(Tormentor):
    least = 2

    def __init__(self, seed, calm, number, folder):
        super().__init__(f"{seed} {number}", calm)
        self.number, self.folder = number, folder
        self.lives = itertools.count()
        self.thaws = []  # When it, or part of it, went on after a freeze.
        self.deaths = []  # The logs of workers that ended when nobody had asked them to.
        self.launch()

    def faults(self):
        """Each worker starts at another place, so that two strikes on each of three cover them all."""
        faults = [self.freeze_worker, self.kill_child, self.freeze_child, self.kill_worker]
        faults += [self.freeze_parent, self.terminate_worker]
        first = 2 * self.number % len(faults)
        return faults[first:] + faults[:first]

    def launch(self):
        log = self.folder / f"worker-{self.number}-{next(self.lives)}.log"
        self.command = Command(["queuety_worker", "--threads", 4, "--grace", 1], log)

    def wait_ready(self):
        """Like a service manager, start it again if it has ended."""

        def is_ready():
            if not self.command.alive:
                self.command.kill()
                self.launch()
            return READY in self.command.log

        wait_until(is_ready, _PATIENCE, lambda: self.command.log)

    def check_alive(self):
        if not self.command.alive:
            self.deaths.append(self.command.log[-2000:])
            self.wait_ready()

    def kill_worker(self):
        self.check_alive()
        self._replace()

    def terminate_worker(self):
        self.check_alive()
        if self.command.stop(_PATIENCE):
            self.deaths.append(self.command.log[-2000:])
        self._replace()

    def kill_child(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._child().kill()

    def freeze_child(self):
        self._freeze(self._child().send_signal)

    def freeze_parent(self):
        self._freeze(self.command.signal)

    def freeze_worker(self):
        self._freeze(self.command.signal_all)

    def _replace(self):
        self.command.kill()
        self.launch()
        self.wait_ready()

    def _child(self):
        def children():
            self.check_alive()
            with contextlib.suppress(psutil.NoSuchProcess):
                found = [(child, " ".join(child.cmdline())) for child in self.command.children()]
                return [child for child, line in found if "queuety_worker" in line]

        return self.random.choice(wait_until(children))

    def _freeze(self, send):
        """The first freeze lasts until the others have taken its jobs. Later ones may end sooner."""
        with contextlib.suppress(psutil.NoSuchProcess):
            send(signal.SIGSTOP)
            time.sleep(WORKER_TIMEOUT * self.random.uniform(0.2 if self.thaws else 2.5, 3))
            self.thaws.append(time.time())
            send(signal.SIGCONT)

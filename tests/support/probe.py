"""Lets a test watch and hold handlers in other processes, through files and without the database.

def branch(state, item, index):
    probe = Probe.current(state)
    probe.note("start", index=index)
    probe.block("go")                     # or: await probe.ablock("go")

def test_it(worker, probe):
    run = flow.dispatch({"items": [1, 2]})
    worker()
    probe.wait_for("start", count=2)
    probe.open("go")
"""

import asyncio
import json
import os
import time
from pathlib import Path

from tests.support.waiting import INTERVAL, PATIENCE, wait_until

VARIABLE = "QUEUETY_TEST_PROBE"
GATE_PATIENCE = 100  # Longer than a test waits for anything, yet a forgotten handler ends.


class Probe:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._journal = self.folder / "events.jsonl"

    @classmethod
    def current(cls, state=None):
        """The probe that `state["probe"]` names, or else the one of the running test's `probe` fixture."""
        return cls((state or {}).get("probe") or os.environ[VARIABLE])

    @property
    def state(self):
        """To merge into a run's state."""
        return {"probe": str(self.folder)}

    def note(self, event, **data):
        """Record an event, with the process id and the time. It survives a kill straight afterwards."""
        line = json.dumps({"event": event, "pid": os.getpid(), "time": time.time(), **data}) + "\n"
        # One unbuffered append, so that lines from several processes never mix.
        with self._journal.open("ab", buffering=0) as journal:
            journal.write(line.encode())

    def events(self, event=None, **data):
        """The events so far, as dicts and in order, that have this name and these values."""
        wanted = data if event is None else {"event": event, **data}
        lines = self._journal.read_text().split("\n")[:-1] if self._journal.exists() else []
        return [found for found in map(json.loads, lines) if wanted.items() <= found.items()]

    def count(self, event=None, **data):
        return len(self.events(event, **data))

    def wait_for(self, event, count=1, timeout=PATIENCE, **data):
        """Return the matching events once there are at least `count`."""
        wait_until(
            lambda: self.count(event, **data) >= count,
            timeout,
            lambda: f"{count} of {event!r} {data}; the last events were {self.events()[-20:]}",
        )
        return self.events(event, **data)

    def open(self, gate="go"):
        self._gate(gate).touch()

    def close(self, gate="go"):
        self._gate(gate).unlink(missing_ok=True)

    def is_open(self, gate="go"):
        return self._gate(gate).exists()

    def block(self, gate="go", timeout=GATE_PATIENCE):
        wait_until(lambda: self.is_open(gate), timeout, f"the gate {gate!r} is closed")

    async def ablock(self, gate="go", timeout=GATE_PATIENCE):
        async with asyncio.timeout(timeout):
            while not self.is_open(gate):
                await asyncio.sleep(INTERVAL)

    def _gate(self, name):
        return self.folder / f"gate-{name}"

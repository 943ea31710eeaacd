"""When each handler and each undo started and stopped. It is a file, so that it is true through outages too."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from django_queuety import current_job

VARIABLE = "QUEUETY_CHAOS_TRACE"  # It holds the file's path.


class Call(NamedTuple):
    run_id: int
    key: str
    undoes_key: str | None
    given: object  # The output that an undo was given.
    started: float
    stopped: float | None = None  # None if it was killed.
    has_returned: bool = False


@contextmanager
def traced(given=None):
    call = Call(current_job.workflow_id, current_job.idempotency_key, current_job.undoes_key, given, time.time())
    _append(call)
    try:
        yield
        call = call._replace(has_returned=True)
    finally:
        _append(call._replace(stopped=time.time()))


def _append(call):
    with Path(os.environ[VARIABLE]).open("ab", buffering=0) as file:
        file.write(json.dumps(call).encode() + b"\n")


def read_calls():
    calls = [Call(*json.loads(line)) for line in Path(os.environ[VARIABLE]).read_text().splitlines()]
    return list({(call.key, call.started): call for call in calls}.values())

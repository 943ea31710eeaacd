"""Events that workers note for the scenario that started them, in files so that the database sees no extra load."""

import os
import time
from pathlib import Path
from typing import NamedTuple


class Event(NamedTuple):
    subject: int
    time: float  # `time.monotonic()`, which all processes on a machine share.


def _path(topic: str) -> Path:
    return Path(os.environ["BENCH_FOLDER"], f"{topic}.journal")


def write(topic: str, subject: int = 0) -> None:
    line = f"{subject} {time.monotonic()}\n"
    with _path(topic).open("a") as file:
        file.write(line)


def read(topic: str) -> list[Event]:
    lines = _path(topic).read_text().split("\n")[:-1] if _path(topic).exists() else []
    return [Event(int(subject), float(moment)) for subject, moment in map(str.split, lines)]

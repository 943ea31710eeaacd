"""Run mixed workflows on real workers while killing and freezing them, restarting the database and pressing
retry, pause, resume and cancel at any level of a tree. Exits with 1 unless every run came out right.

The seed fixes the runs, and the order and spacing of the faults. It cannot fix what each fault interrupts.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import dj_database_url
import django
from django.core.management import call_command

from devtools.postgres import Postgres
from tests.chaos import trace
from tests.chaos.faults import WORKER_TIMEOUT


def at_least(least):
    def whole_number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return whole_number


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--runs", type=at_least(1), default=50_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--workers", type=at_least(3), default=3)
    parser.add_argument("--sqlite", action="store_true", help="in place of a private PostgreSQL server")
    parser.add_argument("--patience", type=at_least(1), default=60, help="seconds without progress before it gives up")
    return parser.parse_args()


def set_up_django(url):
    overrides = {"DATABASES": {"default": dj_database_url.parse(url)}, "QUEUETY": {"WORKER_TIMEOUT": WORKER_TIMEOUT}}
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    os.environ["QUEUETY_TEST_SETTINGS"] = json.dumps(overrides)
    os.environ["QUEUETY_TEST_SIGNALS"] = "1"
    django.setup()
    call_command("migrate", verbosity=0)


def report(storm, audit, seconds):
    print(f"\n{len(storm.dispatched):,} runs dispatched in {seconds:.0f} s, with seed {storm.seed}.")
    struck = sum((tormentor.struck for tormentor in storm.tormentors), Counter())
    for title, counts in (("Faults", struck), ("Pressed", storm.pressed), ("Judged", audit.seen)):
        print(f"{title}: {', '.join(f'{name} {count:,}' for name, count in sorted(counts.items()))}.")
    print()
    for heading, found in audit.findings.items():
        print(f"{len(found):>7,}  {heading}")
        for finding in found[:5]:
            print(f"           {finding}")


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no server or worker is left behind.
    folder = Path(tempfile.mkdtemp(prefix="queuety-chaos-"))
    print(f"The workers' logs are in {folder}, which is kept unless all goes well.", flush=True)
    (folder / "trace").touch()
    os.environ[trace.VARIABLE] = str(folder / "trace")
    with nullcontext() if options.sqlite else Postgres(settings={"max_connections": 60 * options.workers}) as server:
        set_up_django(server.create_database("chaos") if server else f"sqlite:///{folder / 'db.sqlite3'}")
        from tests.chaos.audit import Audit
        from tests.chaos.storm import Storm

        began = time.monotonic()
        storm = Storm(options.runs, options.seed, options.workers, options.patience, server, folder)
        storm.blow()
        seconds = time.monotonic() - began
        report(storm, audit := Audit(storm).run(), seconds)
    if any(audit.findings.values()) or len(storm.dispatched) < options.runs:
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())

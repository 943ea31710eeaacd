"""Makes the files in format_1/: a database for each vendor as SQL, and beside it what format 1 read from it.

Run it from this repository's root, with the package of the release in front of today's:

    mkdir /tmp/release && git archive 4e5fd61 django_queuety | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release:. python -P tests/upgrade/make_format_1.py sqlite
    PYTHONPATH=/tmp/release:. python -P tests/upgrade/make_format_1.py postgresql
"""

import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import dj_database_url
import django

from devtools.postgres import Postgres
from tests.support import probe as probes
from tests.support.commands import Command
from tests.support.waiting import PATIENCE, wait_until

FOLDER = Path(__file__).parent / "format_1"
HOUR = 3600
WIDE = [0] * 600
VALUES = {"day": date(2026, 1, 2), "at": datetime(2026, 1, 2, 3, 4, 5, 6, UTC), "price": Decimal("1.50"), 7: "é\r\0"}


def fill(folder):
    """Leave runs in every status, under a worker that has been killed."""
    from django.db import connection
    from django_queuety.engine.prune import prune

    from django_queuety import cancel_workflow, db, pause_workflow, retry_workflow
    from django_queuety.models import Job, Step, Workflow
    from tests.upgrade.flows import summing

    def start(name, items, *, delay=None, key=None, **options):
        state = {"name": name, "items": items, "values": VALUES}
        return summing(name, **options).dispatch(state, delay=delay, idempotency_key=key, unique_key=key)

    def ended(run):
        return run.wait(PATIENCE)

    probe = probes.Probe.current()
    arguments = ("queuety_worker", "--processes", 1, "--threads", 16, "--queues", "default")
    worker = Command(arguments, folder / "log", program=(sys.executable, "-P", "-m", "django"))
    try:
        ended(start("completed", [0, 0, 0], key="once"))
        ended(start("completed with a failure", [0, "fail", 0], max_failures=1))
        ended(start("completed by reference", [0] * 101))
        ended(start("completed wide race", ["fail", *WIDE], mode="first_success", concurrency=1))
        ended(start("failed", [0, 0, "fail"], concurrency=1))
        ended(start("failed wide", [0, "fail", *WIDE], concurrency=1))
        retry_workflow(ended(start("retried before on_failure", [0, "fail"], concurrency=1)))
        owing = start("owing on_failure", ["hang", "fail later"])
        start("in flight", [0, "hang", "hang"], key="live")
        start("in flight wide", [0, "hang", "hang", *WIDE], concurrency=2)
        start("in flight with a deadline", ["hang", 0], concurrency=1, deadline=24 * HOUR)
        in_flight = start("paused in flight", ["hang", 0], concurrency=1)
        probe.wait_for("hanging", 7)
        probe.open("late")
        ended(owing)
        pause_workflow(in_flight)
        start("backing off", [0, "flaky"], backoff=[HOUR])
        start("backing off past its deadline", ["flaky"], backoff=[HOUR], deadline=HOUR / 2)
        start("delayed", [0, 0], delay=HOUR)
        start("delayed and empty", [], delay=HOUR)
        start("rate limited", [0, 0], rate_limit="1/h", rate_key="slow")
        pruned = ended(start("half pruned", [0, "fail", 0], max_failures=1))
        deleted = ended(start("deleted by SQL", [0, "fail"], max_failures=1))
        wait_until(lambda: not Step.every.filter(queue="default", ready=True).exists())
        wait_until(lambda: Job.objects.filter(status="running").count() == 7)
    finally:
        worker.kill()
    start("waiting", [0, 0])
    pause_workflow(start("paused wide", WIDE))
    cancel_workflow(start("cancelled and owing a signal", [0, 0]))
    assert next(prune(db.borrow(), Workflow.objects.filter(pk=pruned.pk))).runs == [pruned.pk]
    with connection.cursor() as cursor:
        cursor.execute("DELETE FROM django_queuety_workflow WHERE id = %s", [deleted.pk])
        cursor.execute("UPDATE django_queuety_worker SET host = 'gone'")


def dump_postgresql(server, url):
    """Without what only some versions or builds of the server accept."""
    options = ("--inserts", "--rows-per-insert=1000", "--no-owner", "--no-toast-compression")
    text = subprocess.run([server.binaries / "pg_dump", *options, url], check=True, capture_output=True).stdout.decode()
    text = re.sub(r"^(--|SET |\\(un)?restrict |SELECT pg_catalog.set_config).*\n", "", text, flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", text).lstrip()


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as database:
        return "".join(f"{line}\n" for line in database.iterdump())


def main(vendor):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(Postgres(durable=False)) if vendor == "postgresql" else None
        url = server.create_database("format_1") if server else f"sqlite:///{folder / 'db.sqlite3'}"
        os.environ["DJANGO_SETTINGS_MODULE"], os.environ[probes.VARIABLE] = "tests.settings", str(folder)
        os.environ["QUEUETY_TEST_SETTINGS"] = json.dumps({"DATABASES": {"default": dj_database_url.parse(url)}})
        django.setup()
        from django.core.management import call_command
        from django.db import connection

        from tests.upgrade.reading import read

        call_command("migrate", "django_queuety", verbosity=0)
        with connection.cursor() as cursor:  # Tracebacks would name this machine's folders.
            fill(folder)
            cursor.execute("UPDATE django_queuety_attempt SET traceback = replace(traceback, %s, '')", [os.getcwd()])
        seen = {"made_us": time.time_ns() // 1000, "read": read()}
        connection.close()
        FOLDER.mkdir(exist_ok=True)
        (FOLDER / f"{vendor}.json").write_text(json.dumps(seen, indent=1) + "\n")
        text = dump_postgresql(server, url) if server else dump_sqlite(folder / "db.sqlite3")
        (FOLDER / f"{vendor}.sql").write_bytes(text.encode())


if __name__ == "__main__":
    main(*sys.argv[1:])

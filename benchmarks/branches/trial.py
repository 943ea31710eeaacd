"""One round: `python -m benchmarks.branches.trial SCALE CHECKOUT`, with the database in the environment."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import processes, site
from benchmarks.measure import check, expected_total, scaled, timed
from benchmarks.trials import report


def cpu_seconds(pids: list[int]) -> float:
    """What these processes and their descendants have used, with descendants that have ended."""
    total = 0.0
    for process in (member for pid in pids for member in processes.family(pid)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def main(scale: float, checkout: Path) -> None:
    site.set_up()
    site.migrate()

    from django.db import connection

    import django_queuety
    from benchmarks.branches.handlers import KINDS
    from benchmarks.site import flows
    from benchmarks.site.models import Credit
    from benchmarks.site.workers import workers

    check("The code under test", Path(django_queuety.__file__).resolve().parents[1], checkout)
    Credit.objects.create(amount=1)
    with workers() as pids:
        if connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_backend_pid()")
                pids = [*pids, psutil.Process(*cursor.fetchone()).ppid()]
        for kind, (handler, size) in KINDS.items():
            flow, branches = flows.fan_out(handler), scaled(size, scale)
            flows.complete(flow, max(branches // 10, 10))
            before = cpu_seconds(pids)
            seconds, run = timed(lambda: flows.complete(flow, branches))  # noqa: B023 - it is called at once.
            cpu = cpu_seconds(pids) - before
            check(f"The sum of {kind}", run.state["total"], expected_total(branches))
            report({"kind": kind, "wall": seconds / branches * 1e6, "cpu": cpu / branches * 1e6})


if __name__ == "__main__":
    processes.unwind_on_sigterm()
    main(float(sys.argv[1]), Path(sys.argv[2]))

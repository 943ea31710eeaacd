"""One round: `python -m benchmarks.compare.trial SCALE CHECKOUT ONLY`, with the database in the environment."""

import re
import sys
from pathlib import Path

from benchmarks import processes, site
from benchmarks.measure import check, scaled
from benchmarks.trials import report


def main(scale: float, checkout: Path, only: str) -> None:
    site.set_up()
    site.migrate()

    import django_queuety
    from benchmarks.compare.workloads import WORKLOADS
    from benchmarks.site.models import Credit
    from benchmarks.site.workers import workers

    check("The code under test", Path(django_queuety.__file__).resolve().parents[1], checkout)
    Credit.objects.create(amount=1)
    with workers() as pids:
        pids = [*pids, *site.server_pids()]
        for workload in (workload for workload in WORKLOADS if re.search(only, workload.name)):
            count = scaled(workload.size, scale)
            workload.seconds(max(count // 10, 10))
            before = processes.cpu_seconds(pids)
            seconds = workload.seconds(count)
            cpu = processes.cpu_seconds(pids) - before
            report({"workload": workload.name, "wall": seconds / count * 1e6, "cpu": cpu / count * 1e6})


if __name__ == "__main__":
    processes.unwind_on_sigterm()
    main(float(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])

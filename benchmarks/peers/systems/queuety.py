"""This app: the public API, and one worker command with default flags but for the slots in `io`."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db.models import Count, Sum

from benchmarks import site
from benchmarks.measure import Runner, check, expected_total
from benchmarks.peers.systems import SLOTS, WORKLOAD
from benchmarks.site.workers import workers

FLAGS = {"io": [f"--threads={SLOTS}"], "io-async": [f"--async-slots={SLOTS}"]}


@contextmanager
def serve() -> Iterator[Runner]:
    site.set_up()
    site.migrate()
    from benchmarks.site import flows
    from benchmarks.site.models import Credit
    from django_queuety.models import Step

    special = {"io-async": flows.fan_out(flows.async_branch), "atomic": flows.fan_out(flows.credit, atomic=True)}
    with workers(*FLAGS.get(WORKLOAD, ())):
        yield flows.runner(special.get(WORKLOAD, flows.PLAIN))
    if WORKLOAD == "atomic":
        widths = list(Step.objects.filter(name="fan").values_list("total", flat=True))
        written = Credit.objects.aggregate(rows=Count("id"), total=Sum("amount"))
        check("The atomic writes", written, {"rows": sum(widths), "total": sum(map(expected_total, widths))})

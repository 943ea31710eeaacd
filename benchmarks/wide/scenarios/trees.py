"""Child runs by the hundred thousand, and as many runs that wait."""

import time

import psutil
from django.db import transaction

import django_queuety
from benchmarks import processes, site
from benchmarks.measure import Stopwatch, check, timed, wait_until
from benchmarks.site import flows
from benchmarks.wide import handlers, history
from benchmarks.wide.probes import peak_memory, rate, spread, warm_workers
from benchmarks.wide.registry import Figure, Figures, Size, scenario
from django_queuety.models import Step, Workflow


def _children_per_second(count: int, repeats: int = 1) -> Figure:
    stopwatch = Stopwatch(flows.runner(handlers.TWO_STEP_CHILDREN))
    seconds = sum(stopwatch.seconds(1, count) for _ in range(repeats)) / repeats
    return rate(f"{count:,} children", count, seconds, "children")


@scenario("100,000 two-step children beside 1,000: the cost of each, and the largest process")
def children(size: Size) -> Figures:
    with warm_workers() as [pid]:
        _children_per_second(size(100))
        yield (few := _children_per_second(size(1_000), repeats=5))
        with peak_memory([psutil.Process(), *processes.family(pid)]) as peaks:
            yield (many := _children_per_second(size(100_000)))
    ratio = few.values["children/s"] / many.values["children/s"]
    yield Figure("the cost of each, many against few", {"times": ratio}, {"times": 1.3})
    yield Figure("the largest process", {"MB": max(peaks.values())}, {"MB": 300})


@scenario("A 3-branch run beside 100,000 children, and cancelling them")
def beside_children(size: Size) -> Figures:
    count = size(100_000, least=20_000)
    with warm_workers():
        root = flows.start(handlers.TWO_STEP_CHILDREN, count)
        wait_until("the children are under way", root.steps.filter(name="fan", succeeded__gte=1_000).exists)
        samples = Stopwatch(flows.runner()).latencies(size(50))
        live = root.children.filter(status__in=("running", "paused"))
        began = time.perf_counter()
        django_queuety.cancel_workflow(root)  # Raises if it did not last for the whole measurement.
        wait_until("no child is live", lambda: not live.exists(), interval=0.05)
        seconds = time.perf_counter() - began
    yield spread(f"beside {count:,} children", samples, limit_ms=200)
    yield Figure("from the cancel until no child is live", {"s": seconds}, {"s": 5})


@scenario("An idle worker beside 100,000 waiting runs, and beside none")
def idle_beside_waits(size: Size) -> Figures:
    count, seconds = size(100_000), size(10, least=2)
    with warm_workers() as [pid]:
        watched = [pid, *site.server_pids()]

        def idle_figure(label: str) -> Figure:
            before = processes.cpu_seconds(watched)
            elapsed, _ = timed(lambda: time.sleep(seconds))
            return Figure(label, {"% of a core": 100 * (processes.cpu_seconds(watched) - before) / elapsed})

        yield idle_figure("worker and database, beside no run")
        with transaction.atomic():
            for number in range(count):
                handlers.WAITS[number % len(handlers.WAITS)].dispatch()
        unparked = Step.every.filter(status="running", running=0)
        wait_until("every run waits", lambda: not unparked.exists(), interval=0.5)
        check("The waiting runs", Workflow.objects.filter(status="running").count(), count)
        history.vacuum()  # Or else autovacuum would be what is measured.
        yield idle_figure(f"worker and database, beside {count:,} waiting runs")

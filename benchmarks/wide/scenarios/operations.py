"""What an operator does to very wide runs and very full tables."""

import io
import json
import subprocess
from functools import partial

import psutil
from django.core.management import call_command

import django_queuety
from benchmarks.measure import check, expected_total, timed, wait_until
from benchmarks.site import flows, journal
from benchmarks.site.workers import MANAGE
from benchmarks.wide import handlers, history
from benchmarks.wide.probes import MILLION, cost, peak_memory, rate, warm_workers
from benchmarks.wide.registry import Figure, Figures, Size, scenario
from django_queuety.models import Job, Step, Workflow


@scenario("`retry_workflow` on a million branches")
def retry(size: Size) -> Figures:
    branches = size(MILLION, least=1_000)
    fail_fast = flows.fan_out(handlers.fragile, max_attempts=1)
    with warm_workers():
        failed = {
            "a tenth failed": flows.finish(flows.start(handlers.FRAGILE, branches, every=10), "failed"),
            "nearly all missing": flows.finish(flows.start(fail_fast, branches, every=10), "failed"),
        }
        journal.write("fixed")
        for label, run in failed.items():
            left = branches - run.steps.get(name="fan").succeeded
            yield Figure(f"{label}: the call", cost(partial(django_queuety.retry_workflow, run))[0])
            seconds, done = timed(partial(flows.finish, run))
            check("The sum", done.state["total"], expected_total(branches))
            yield rate(f"{label}: from then to completion", left, seconds)


@scenario("Pause, resume and cancel, halfway through a million branches")
def cancel(size: Size) -> Figures:
    branches = size(MILLION, least=10_000)
    with warm_workers():
        run = flows.start(flows.fan_out(handlers.slow_second_half), branches)
        step = Step.objects.filter(workflow=run, name="fan")
        wait_until("half are done", step.filter(succeeded__gte=branches // 2).exists, interval=0.05)
        for verb, status in (("pause", "paused"), ("resume", "running"), ("cancel", "cancelled")):
            values, _ = cost(partial(getattr(django_queuety, f"{verb}_workflow"), run))
            check("The status", Workflow.objects.values_list("status", flat=True).get(pk=run.pk), status)
            yield Figure(f"{verb}_workflow", values)
        rows = Job.objects.filter(pk__range=step.get().job_ids, status__in=["pending", "running"])
        seconds, _ = timed(lambda: wait_until("no job is left live", lambda: not rows.exists(), limit=60))
        yield Figure("from then until no job is seen waiting or running", {"ms": 1000 * seconds})


@scenario("Deleting a finished run of a million branches")
def delete(size: Size) -> Figures:
    with warm_workers():
        run = flows.complete(flows.fan_out(stream_results=True), size(MILLION))
    jobs = Job.objects.filter(pk__range=run.steps.get(name="fan").job_ids)
    check("The jobs before", jobs.count(), size(MILLION))
    caller = psutil.Process()
    before = caller.memory_info().rss / 1e6
    with peak_memory([caller]) as peaks:
        values, _ = cost(run.delete)
    check("The jobs after", jobs.count(), 0)
    yield Figure(f"{size(MILLION):,} branches", values | {"MB more memory": peaks[caller.pid] - before})


def _command(label: str, *arguments: object, shows: object = "") -> Figure:
    text = io.StringIO()
    values, _ = cost(lambda: call_command("queuety", *map(str, arguments), stdout=text))
    check(f"`queuety {label}` prints {shows!r}", str(shows) in text.getvalue(), True)
    return Figure(label, values | {"KB": len(text.getvalue()) / 1000})


@scenario("The `queuety` commands, over 100,000 runs and a million jobs")
def commands(size: Size) -> Figures:
    history.fill(size(100_000))
    history.vacuum()
    with warm_workers():
        failed = flows.finish(flows.start(handlers.FRAGILE, size(200_000, least=200), every=200), "failed")
        state = json.dumps({"branches": 100_000, "sleep": 0.05})
        yield _command("dispatch", "dispatch", "benchmarks.site.flows.PLAIN", "--state", state)
        live = Workflow.objects.latest("id")
        wait_until("it has fanned out", live.steps.filter(name="fan", succeeded__gt=0).exists)
        yield _command("list", "list", shows=live.pk)
        yield _command("status of a running run", "status", live.pk, shows="running")
        yield _command("status of a wide failed run", "status", failed.pk, shows="failed")
        yield _command("status --json of that run", "status", failed.pk, "--json", shows='"failed"')
        yield _command("stats", "stats")
        yield _command("health", "health")
        seconds, _ = timed(lambda: subprocess.run([*MANAGE, "queuety", "health"], check=True, capture_output=True))
        yield Figure("health, as a new process", {"ms": 1000 * seconds})
        for verb in ("pause", "resume", "cancel"):
            yield _command(verb, verb, live.pk)
        flows.finish(live, "cancelled")
        journal.write("fixed")
        yield _command("retry", "retry", failed.pk)
        flows.finish(failed)
        yield _command(f"prune of {history.describe()}", "prune", "--older-than", "0s")
        check("The completed runs left", Workflow.objects.filter(status="completed").count(), 0)

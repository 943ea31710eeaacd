"""Run this app beside other Python queues, interleaved, and compare the medians."""

import argparse
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import asdict

from benchmarks import output
from benchmarks.measure import scaled
from benchmarks.peers import chart, environment, tables
from benchmarks.peers.catalogue import SLOW_SHARE, SYSTEMS, WORKLOADS
from benchmarks.peers.redis_server import redis_server
from benchmarks.peers.results import Result
from benchmarks.trials import TrialFailed, run_trial
from devtools.postgres import Postgres


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"unknown: {', '.join(unknown)}. Known: {', '.join(known)}")
        return [name for name in known if name in text.split(",")]

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, known in (("--systems", SYSTEMS), ("--workloads", WORKLOADS)):
        parser.add_argument(flag, type=_names(known), default=list(known), help=f"some of {','.join(known)}")
    parser.add_argument("--repeats", type=int, default=3, help="trials behind each median (3)")
    parser.add_argument("--full", action="store_true", help="give slow peers and long workloads every repeat and size")
    parser.add_argument("--python", help="the Python, 3.12 or later, on which every system runs")


def _plan(options: argparse.Namespace) -> list[tuple[Result, int]]:
    """Each empty result, with the number of trials that it is to get."""
    plan = []
    for workload_name in options.workloads:
        for system_name in options.systems:
            workload, system = WORKLOADS[workload_name], SYSTEMS[system_name]
            if workload_name in system.workloads:
                share = SLOW_SHARE if system.slow and workload.is_rate and not options.full else 1
                once = (system.slow or workload.once) and not options.full
                result = Result(system_name, workload_name, scaled(workload.size, options.scale * share))
                plan.append((result, 1 if once else options.repeats))
    return plan


def _measure(result: Result, server: Postgres, python: str) -> dict[str, str]:
    """Add one sample to a result, and return the versions of what was measured."""
    variables = {"BENCH_SYSTEM": result.system, "BENCH_WORKLOAD": result.workload}
    with ExitStack() as stack:
        if result.system == "celery":
            variables["BENCH_REDIS_URL"] = stack.enter_context(redis_server())
        database = None if result.workload == "sqlite" else server
        [record] = run_trial("benchmarks.peers.trial", [result.size], database, python=python, **variables)
    result.samples.append(record["value"])
    return dict(record["versions"])


def run(options: argparse.Namespace) -> bool:
    plan = _plan(options)
    if not plan or options.repeats < 1:
        sys.exit("Nothing to measure: these systems run none of these workloads, or --repeats is below 1.")
    python = environment.prepare(options.python)
    failures = []
    with Postgres() as server:
        facts = output.machine(server)
        for turn in range(options.repeats):
            # Alternate the order, so that a machine that slows or speeds up favours nobody.
            for result, repeats in plan[:: -1 if turn % 2 else 1]:
                if turn >= repeats:
                    continue
                print(f"{turn + 1}/{repeats} {result.workload:12} {result.system:19}", end="", flush=True)
                try:
                    facts |= _measure(result, server, python)
                    print(output.number(result.samples[-1]), result.unit)
                except TrialFailed as failure:
                    failures.append(f"{result.system} on {result.workload}")
                    print(f"FAILED\n{failure}")
    results = [result for result, _ in plan if result.samples]
    notes = [output.describe(facts), *(f"Failed: {failure}." for failure in failures)]
    markdown = "\n\n".join([*tables.render(results), *notes])
    print(f"\n{markdown}\n")
    measured = [asdict(result) | {"median": result.median, "unit": result.unit} for result in results]
    data = {"machine": facts, "scale": options.scale, "results": measured, "failures": failures}
    output.save(options.output, "peers", data, md=markdown, svg=chart.render(results))
    return not failures

"""Time this app's features one by one, each on a new database."""

import argparse
import platform
import sys
from contextlib import nullcontext
from dataclasses import asdict

import django

from benchmarks import output
from benchmarks.trials import TrialFailed, run_trial
from benchmarks.wide.registry import Figure, load_scenarios
from devtools.postgres import Postgres

# Eight workers, or a hundred waiting threads, may need more connections than the stock 100.
SERVER_SETTINGS = {"max_connections": 300}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="the scenarios to run (all)")
    parser.add_argument("--list", action="store_true", help="describe the scenarios and exit")
    parser.add_argument("--sqlite", action="store_true", help="use SQLite, and only the scenarios that apply to it")


def run(options: argparse.Namespace) -> bool:
    known = {name: one for name, one in load_scenarios().items() if not (options.sqlite and one.needs_postgres)}
    if options.list:
        print(output.table(["Scenario", "Measures"], [[name, one.summary] for name, one in known.items()]))
        return True
    if unknown := set(options.scenarios) - set(known):
        sys.exit(f"No such scenario on this database: {', '.join(unknown)}. Known: {', '.join(known)}.")
    figures: dict[str, list[Figure]] = {name: [] for name in options.scenarios or known}
    failures = []
    with nullcontext() if options.sqlite else Postgres(settings=SERVER_SETTINGS) as server:
        facts = output.machine(server) | {"Python": platform.python_version(), "Django": django.__version__}
        for name, found in figures.items():
            print(f"{name}: {known[name].summary}", flush=True)
            try:
                for record in run_trial("benchmarks.wide.trial", [name, options.scale], server):
                    found.append(figure := Figure(**record))
                    print(f"  {figure.label}: {figure.reading}  {figure.verdict}".rstrip(), flush=True)
            except TrialFailed as failure:
                failures.append(name)
                print(f"  FAILED\n{failure}")
    rows = [[name, one.label, one.reading, one.verdict] for name, found in figures.items() for one in found]
    notes = [output.describe(facts | {"scale": f"{options.scale:g}"}), *(f"Failed: {name}." for name in failures)]
    print("", *notes, sep="\n")
    markdown = "\n\n".join([output.table(["Scenario", "Measure", "Result", "Target"], rows), *notes])
    measured = {name: list(map(asdict, found)) for name, found in figures.items()}
    data = {"machine": facts, "scale": options.scale, "figures": measured, "failures": failures}
    output.save(options.output, "wide-sqlite" if options.sqlite else "wide", data, md=markdown)
    return not failures

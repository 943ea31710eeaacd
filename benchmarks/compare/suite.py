"""Time the main workloads, and branches that use the ORM, in this checkout and in another, in turns."""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import ROOT, output
from benchmarks.trials import TrialFailed, run_trial
from devtools.postgres import Postgres

MEASURES = {"wall": "Time", "cpu": "CPU of worker and database"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", type=checkout, metavar="FOLDER", help="another checkout to compare with")
    parser.add_argument("--rounds", type=rounds, default=5, help="how often to time each checkout (5)")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the workloads whose names match")
    parser.add_argument("--sqlite", action="store_true", help="use SQLite")


def checkout(text: str) -> Path:
    if not Path(text, "django_queuety").is_dir():
        raise argparse.ArgumentTypeError(f"{text} has no django_queuety folder")
    return Path(text).resolve()


def rounds(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _round(folder: Path, options: argparse.Namespace, server: Postgres | None) -> Iterator[dict[str, Any]]:
    """Run this checkout's benchmark on the app in `folder`."""
    with tempfile.TemporaryDirectory(prefix="queuety-app-") as first:
        Path(first, "django_queuety").symlink_to(folder / "django_queuety")
        path = os.pathsep.join([first, str(ROOT)])
        arguments = [options.scale, folder, options.only]
        yield from run_trial("benchmarks.compare.trial", arguments, server, PYTHONPATH=path, PYTHONSAFEPATH="1")


def run(options: argparse.Namespace) -> bool:
    checkouts = {"this": ROOT} | ({"other": options.against} if options.against else {})
    samples: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    with nullcontext() if options.sqlite else Postgres() as server:
        facts = output.machine(server)
        for number in range(options.rounds):
            for name in sorted(checkouts, reverse=number % 2 == 1):  # Neither always has the warmer machine.
                try:
                    for record in _round(checkouts[name], options, server):
                        samples[record["workload"]][name].append(record)
                except TrialFailed as failure:
                    print(failure, file=sys.stderr)
                    return False
            print(f"Round {number + 1} of {options.rounds} is done.", flush=True)
    rows = []
    for workload, by_checkout in samples.items():
        for measure, label in MEASURES.items():
            medians = {name: median(record[measure] for record in by_checkout[name]) for name in checkouts}
            change = [f"{medians['this'] / medians['other'] - 1:+.1%}"] if medians.get("other") else []
            rows.append([workload, label, *(f"{value:,.1f} µs" for value in medians.values()), *change])
    headings = ["Workload", "Median", "This checkout", *(["The other", "Change"] * bool(options.against))]
    markdown = "\n\n".join([output.table(headings, rows), output.describe(facts)])
    print(markdown)
    output.save(options.output, "compare", {"machine": facts, "samples": samples}, md=markdown)
    return True

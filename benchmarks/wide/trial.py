"""One scenario: `python -m benchmarks.wide.trial NAME SCALE`, with the database in the environment."""

import sys
from dataclasses import asdict
from functools import partial

from benchmarks import processes, site
from benchmarks.measure import scaled
from benchmarks.trials import report
from benchmarks.wide.registry import load_scenarios

if __name__ == "__main__":
    processes.unwind_on_sigterm()
    chosen = load_scenarios()[sys.argv[1]]
    site.migrate()
    for figure in chosen.body(partial(scaled, scale=float(sys.argv[2]))):
        report(asdict(figure))

import argparse
import sys
from pathlib import Path

from benchmarks import CACHE, processes
from benchmarks.compare import suite as compare
from benchmarks.peers import suite as peers
from benchmarks.wide import suite as wide

SUITES = {"peers": peers, "wide": wide, "compare": compare}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="With no suite named, `peers` runs.")
    commands = parser.add_subparsers(dest="suite")
    for name, suite in SUITES.items():
        command = commands.add_parser(name, help=suite.__doc__, description=suite.__doc__)
        suite.add_arguments(command)
        command.add_argument("--scale", type=scale, default=1.0, help="multiply every size by this, such as 0.01")
        command.add_argument("--output", type=Path, default=CACHE / "results", help="the folder for the results")
    if not arguments or arguments[0] not in (*SUITES, "-h", "--help"):
        arguments = ["peers", *arguments]
    options = parser.parse_args(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    processes.unwind_on_sigterm()
    return 0 if SUITES[options.suite].run(options) else 1


def scale(text: str) -> float:
    if not 0 < (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError("must be above 0 and at most 1")
    return value


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

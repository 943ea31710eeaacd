"""Benchmarks. `python -m benchmarks --help` lists the suites."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache" / "benchmarks"

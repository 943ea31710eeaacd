"""The shared workloads as an SVG bar chart."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.output import number
from benchmarks.peers.catalogue import SHARED, SYSTEMS, WORKLOADS
from benchmarks.peers.results import Result

WIDTH, MARGIN, ROW = 760, 16, 22
BARS_START, BARS_WIDTH = 260, 350

# The chart paints its own background: a page's theme need not be the one that the media query sees.
STYLE = """
svg { font: 13px system-ui, sans-serif; --paper: #fff; --ink: #1f2328; --ours: #0969da; --peer: #8c959f }
@media (prefers-color-scheme: dark) { svg { --paper: #0d1117; --ink: #e6edf3; --ours: #4493f8; --peer: #6e7681 } }
.paper { fill: var(--paper) } text { fill: var(--ink) } .heading, .ours text { font-weight: 600 }
.ours rect { fill: var(--ours) } .peer rect { fill: var(--peer) }
"""


def _panel(results: Sequence[Result]) -> Iterator[str]:
    """One workload's rows, each drawn on a baseline of 0."""
    largest = max(results, key=lambda result: result.size)
    better = "higher" if WORKLOADS[largest.workload].is_rate else "lower"
    yield f'<text class="heading" x="{MARGIN}">{escape(largest.title)} ({largest.unit}, {better} is better)</text>'
    longest = max(result.median for result in results)
    for result in sorted(results, key=lambda result: -result.speed):
        length = max(1, round(BARS_WIDTH * result.median / longest))
        note = "" if result.size == largest.size else f" (size {result.size:,})"
        yield (
            f'<g class="{"ours" if result.system == "queuety" else "peer"}">'
            f'<text x="{BARS_START - 8}" text-anchor="end">{escape(SYSTEMS[result.system].title)}</text>'
            f'<rect x="{BARS_START}" y="-12" width="{length}" height="15" rx="2"/>'
            f'<text x="{BARS_START + length + 6}">{number(result.median)}{note}</text></g>'
        )
    yield ""


def render(results: Sequence[Result]) -> str:
    panels = [[result for result in results if result.workload == workload] for workload in SHARED]
    rows = [row for panel in panels if panel for row in _panel(panel)]
    height = ROW * len(rows) + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" role="img">',
            "<title>django-queuety beside other Python queues</title>",
            f"<style>{STYLE}</style>",
            '<rect class="paper" width="100%" height="100%" rx="6"/>',
            *(f'<g transform="translate(0 {ROW * n + 6})">{row}</g>' for n, row in enumerate(rows, 1) if row),
            "</svg>",
        ]
    )

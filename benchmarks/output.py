"""What both suites' reports share."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

from devtools.postgres import Postgres


def number(value: float) -> str:
    """Three significant digits, or the whole number from 100 up."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that is also aligned for a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def machine(server: Postgres | None) -> dict[str, str]:
    facts = {"System": f"{platform.system()} {platform.machine()}", "Cores": str(os.cpu_count())}
    if server:
        with server.connect() as connection:
            facts["PostgreSQL"] = (connection.info.parameter_status("server_version") or "").split()[0]
    return facts


def describe(facts: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items()) + "."


def save(folder: Path, suite: str, data: object, **texts: str) -> None:
    """Write `data` as JSON, and each text to a file with its keyword as the extension."""
    for extension, text in {"json": json.dumps(data, indent=1), **texts}.items():
        path = folder / f"{suite}.{extension}"
        path.write_text(text + "\n", encoding="utf-8")
        print(f"Wrote {path}")

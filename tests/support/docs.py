"""The manual's runnable code. A fenced block is runnable if its first line is `# path/to/file.py`."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_HEADER = re.compile(r"# ((?:\w+/)*\w+\.py)\n")


def blocks(page, language=None):
    """The text of each fenced block of `page`, a path from the repository's root, in order."""
    found = _FENCE.findall((ROOT / page).read_text(encoding="utf-8"))
    return [textwrap.dedent(text) for _, tag, text in found if language in (None, tag)]


def files(page):
    """The page's runnable code by path. Blocks that name the same file are joined in order."""
    found = {}
    for text in blocks(page):
        if header := _HEADER.match(text):
            found[header[1]] = found.get(header[1], "") + text + "\n"
    assert found, f"{page} has no runnable block"
    return found


def extract(page, folder):
    """Write the page's files under `folder`, as packages, and return their paths.

    A file that is already there, such as a new project's settings.py, is added to.
    """
    written = []
    for name, text in files(page).items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        for package in Path(name).parents[:-1]:
            Path(folder, package, "__init__.py").touch()
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
        written.append(path)
    return written

"""The virtual environment in which every system runs, this app included, so that all share one Python."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from benchmarks import CACHE, ROOT

FOLDER = CACHE / "venv"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")
_PROBE = "import sys, ensurepip; sys.exit(sys.version_info < (3, 12))"


def _candidates() -> Iterator[str]:
    yield sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for minor in range(12, 20):
        yield f"python3.{minor}"
        yield from map(str, sorted(pyenv.glob(f"versions/3.{minor}.*/bin/python")))


def _find_python(wanted: str | None) -> str:
    for candidate in [wanted] if wanted else _candidates():
        path = shutil.which(candidate)
        if path and not subprocess.run([path, "-c", _PROBE], capture_output=True).returncode:
            return path
    sys.exit(f"The peers need Python 3.12 or later, and {wanted or 'any that was found'} is not. Use --python.")


def prepare(wanted: str | None) -> str:
    """Return the environment's interpreter, building it first if what it should hold has changed."""
    base = _find_python(wanted)
    python, stamp = str(FOLDER / "bin" / "python"), FOLDER / "contents.json"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    contents = json.dumps([base, REQUIREMENTS.read_text(), project["dependencies"], project["version"]])
    if not stamp.exists() or stamp.read_text() != contents:
        print(f"Installing the peers into {FOLDER} with {base}", flush=True)
        subprocess.run([base, "-m", "venv", "--clear", FOLDER], check=True)
        # Editable, so that a change to this app is measured without installing again.
        install = [python, "-m", "pip", "install", "--quiet", "-r", str(REQUIREMENTS), "-e", f"{ROOT}[sample]"]
        subprocess.run(install, check=True)
        stamp.write_text(contents)
    return python

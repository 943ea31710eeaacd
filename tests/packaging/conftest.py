import sys

import django
import pytest

from tests.packaging.running import succeed
from tests.support.commands import ROOT


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """A folder with the sdist, and the wheel that was built from it."""
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return folder


@pytest.fixture(scope="session")
def installed(dist, tmp_path_factory):
    """The Python of a new virtual environment that has the wheel and what it requires, at the suite's Django."""
    python = tmp_path_factory.mktemp("venv") / "bin" / "python"
    succeed(sys.executable, "-m", "venv", "--without-pip", python.parents[1])
    [wheel] = dist.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", python]
    succeed(*pip, "install", "--no-compile", wheel, f"django=={django.__version__}")
    return python

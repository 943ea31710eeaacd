import pytest

from tests.support.invariants import invariants  # noqa: F401
from tests.workers import modules


@pytest.fixture(autouse=True)
def _probe_for_every_worker(probe):
    """Workers learn of the probe from their environment, so it must exist before the first one starts."""


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    """`deploy("old", source)` writes one release of a module of handlers. See `modules.Releases`."""
    with modules.Releases(tmp_path, monkeypatch) as releases:
        yield releases

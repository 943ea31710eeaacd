import os

import pytest
from django.conf import settings

from tests.chaos import network

_NOTICE = pytest.StashKey[str]()


def pytest_collection_modifyitems(config, items):
    """Where namespaces cannot be made, their tests are left out and the summary says so. Root in CI has no excuse."""
    needy = [item for item in items if "lan" in getattr(item, "fixturenames", ())]
    required = os.environ.get("CI") == "true" and os.geteuid() == 0
    if needy and settings.TEST_DB == "postgresql" and not required and (obstacle := network.obstacle()):
        config.hook.pytest_deselected(items=needy)
        items[:] = [item for item in items if item not in needy]
        config.stash[_NOTICE] = f"NOT RUN: the test of workers in network namespaces, because {obstacle}."


def pytest_terminal_summary(terminalreporter, config):
    if notice := config.stash.get(_NOTICE, None):
        terminalreporter.write_line(notice, yellow=True)

"""What tests share. The fixtures that hand these out are in `tests/conftest.py`."""

from tests.support.probe import Probe
from tests.support.waiting import wait_until

__all__ = ["Probe", "wait_until"]

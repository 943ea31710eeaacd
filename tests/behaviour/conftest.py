import pytest

from tests.behaviour import common
from tests.support.invariants import invariants  # noqa: F401


@pytest.fixture
def handler(monkeypatch):
    """A decorator that makes a test's own function or class importable in this process, as `drain` needs."""

    def publish(target):
        target.__module__, target.__qualname__ = common.__name__, target.__name__
        monkeypatch.setattr(common, target.__name__, target, raising=False)
        return target

    return publish


@pytest.fixture
def calls():
    """What `common.scripted` was called with, as (index, attempt)."""
    common.CALLS.clear()
    return common.CALLS


@pytest.fixture
def connect():
    """`connect(signal, receiver)`, until the test ends."""
    connected = []

    def add(signal, receiver, **options):
        signal.connect(receiver, **options)
        connected.append((signal, receiver, options))

    yield add
    for signal, receiver, options in connected:
        signal.disconnect(receiver, **options)

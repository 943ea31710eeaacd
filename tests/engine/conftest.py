import pytest

from tests.engine.driver import Driver
from tests.support.invariants import invariants  # noqa: F401


@pytest.fixture
def driver(transactional_db):
    """`driver()` makes a `Driver`, with a connection and a worker id of its own."""
    made = []

    def make(**options):
        made.append(Driver(len(made) + 1, **options))
        return made[-1]

    yield make
    for each in made:
        each.session.close()

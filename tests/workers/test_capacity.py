"""How much a worker claims, with no worker."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from django_queuety import db, workflow
from django_queuety.engine.messages import End, Outcome
from django_queuety.engine.tick import Engine
from django_queuety.vocabulary import Pool
from django_queuety.worker.allotment import HEADROOM, SLOT, Bid, Budget, share_out
from django_queuety.worker.capacity import LARGE_STATE_BYTES, MOST_CLAIMED, Capacity, Room
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.lease_part import LeasePart
from tests.workers import acts

MANY = 10**6
QUICK = SLOT // 100


def bid(wanted=MANY, *, cost=SLOT, priority=0, newcomer=True):
    return Bid(priority, cost, wanted, newcomer)


def granted(*bids, slots=8, used=0, jobs=MANY):
    share_out(Budget(slots, slots * SLOT - used, jobs), list(bids))
    return [one.granted for one in bids]


def test_equal_priorities_share_evenly_and_take_what_others_leave():
    assert granted(bid(), bid()) == [4, 4]
    assert granted(bid(1), bid(), bid(), slots=9) == [1, 4, 4]
    assert granted(bid(), bid(1)) == [7, 1]


def test_a_crowd_is_served_in_its_order():
    assert granted(*(bid() for _ in range(5)), slots=3) == [1, 1, 1, 0, 0]


def test_a_lower_priority_gets_only_what_is_left():
    assert granted(bid(6, priority=1), bid(), bid(priority=-1)) == [6, 2, 0]


def test_quick_jobs_are_prefetched_up_to_the_headroom():
    assert granted(bid(cost=QUICK)) == [8 * (SLOT - HEADROOM) // QUICK]


def test_the_headroom_is_for_newcomers_and_slow_jobs():
    full = {"used": 8 * (SLOT - HEADROOM)}
    assert granted(bid(cost=QUICK, newcomer=False), **full) == [0]
    assert granted(bid(cost=QUICK), **full) == [SLOT // QUICK]
    assert granted(bid(newcomer=False), **full) == [2]


def test_a_slow_job_takes_the_last_part_of_a_slot():
    assert granted(bid(), used=8 * SLOT - 1) == [1]
    assert granted(bid(), bid(cost=QUICK), used=8 * SLOT) == [0, 0]


@given(
    st.lists(
        st.builds(Bid, st.integers(0, 2), st.sampled_from([20, 999, 15_000, SLOT]), st.integers(0, 5000), st.booleans())
    ),
    st.integers(0, 20),
    st.integers(0, 25 * SLOT),
    st.integers(0, 3000),
)
def test_no_limit_is_passed_and_no_slow_job_waits_beside_free_room(bids, slots, used, jobs):
    bids.sort(key=lambda one: -one.priority)
    counts = granted(*bids, slots=slots, used=used, jobs=jobs)
    left = slots * SLOT - used - sum(one.granted * one.cost for one in bids)
    assert all(0 <= one.granted <= one.wanted for one in bids) and sum(counts) <= jobs
    assert left > -SLOT or not any(counts)
    if any(one.cost == SLOT and one.granted < one.wanted for one in bids):
        assert left <= 0 or sum(counts) == jobs


class Desk:
    """A real engine and a `Capacity`, for one process whose slots are always free."""

    def __init__(self, session, threads):
        config = WorkerConfig(processes=1, threads=threads)
        self.jobs_left = None
        self.capacity = Capacity(config, lambda: Room(config.slots, dict.fromkeys(config.slots, 0), self.jobs_left, ()))
        self._engine = Engine(session, config.id, self.capacity)

    def claim(self):
        """The number of jobs in each lease of one tick."""
        self._leases = self._engine.tick({}).leases
        return [len(lease.branches) for lease in self._leases]

    def measure(self, duration_us, samples=10_000):
        """Tell it that the handler of its last lease has taken so long."""
        lease = self._leases[-1]
        part = LeasePart(lease.assignment, lease.key, Pool.THREAD, SLOT, None, set())
        self.capacity.observe(part, [Outcome(0, End.SUCCEEDED, "", 1, 1 + duration_us)] * samples)


@pytest.fixture
def desk(transactional_db):
    session = db.open_session()
    yield Desk(session, threads=4)
    session.close()


def dispatch(width, padding=0, **options):
    flow = workflow("capacity").for_each("items", acts.echo, "out", **options)
    flow.dispatch({"items": [0] * width, "padding": "x" * padding})


def test_prefetching_follows_the_measured_speed(desk):
    dispatch(20_000)
    assert desk.claim() == [4]
    desk.measure(10, samples=2)
    assert desk.claim() == [6]
    desk.measure(10)
    assert desk.claim() == [MOST_CLAIMED]
    desk.jobs_left = 7
    assert desk.claim() == [7]
    desk.measure(200_000)
    assert desk.claim() == [4]


@pytest.mark.parametrize(
    ("padding", "width", "runs"), [(0, 1, 5), (LARGE_STATE_BYTES, 1, 4), (LARGE_STATE_BYTES, 10, 4)]
)
def test_no_more_large_states_are_claimed_than_there_are_slots(desk, padding, width, runs):
    dispatch(1)
    desk.claim()
    desk.measure(10)
    for _ in range(20):
        dispatch(width, padding)
    assert desk.claim() == [width] * runs


def test_a_wide_step_is_prefetched_however_large_its_state(desk):
    dispatch(5000, LARGE_STATE_BYTES)
    desk.claim()
    desk.measure(10)
    assert desk.claim() == [MOST_CLAIMED]


def test_steps_that_join_a_rate_limits_line_count_as_served(desk):
    for _ in range(20):
        dispatch(1, rate_limit="1/h")
    before = desk.capacity.step_limits()[Pool.THREAD]
    assert desk.claim() == [1]
    assert desk.capacity.step_limits()[Pool.THREAD] == 2 * before

"""The workflows of a storm that have children, waits or undos, and what each must have come to.

Whatever `book` does is undone by `release`. Both leave a trace, which `tree_audit` judges.
"""

import asyncio
import time

from django_queuety import PermanentError, current_job, workflow
from tests.app.models import Account
from tests.chaos.flows import Kind, join, mended
from tests.chaos.trace import traced

EVENT = "tick"
EVENTS_EACH = 3  # A listener is sent 0, 1 and 2.
UNDONE_ON_FAILURE = "overdue"


def begin(state):
    with traced():
        return {"root": current_job.workflow_id}


def take_back(state, output):
    with traced(output):
        pass


def book(state, item, index):
    with traced():
        time.sleep(0.1 if item % 4 == 0 else 0)  # So that faults, cancels and wins find handlers running.
        return item * 2


async def book_later(state, item, index):
    with traced():
        await asyncio.sleep(item % 4 * 0.05)
        return item * 2


def book_too_late(state, item, index):
    """The first branch outlasts its deadline, and takes a while to stop."""
    with traced():
        while index == 0 and not current_job.cancelled:
            time.sleep(0.02)
        time.sleep(0.2 if index == 0 else 0)
        return item * 2


def book_once_mended(state, item, index):
    with traced():
        if index == 1 and not Account.objects.filter(pk=mended(state["root"])).exists():
            raise PermanentError("broken")
        return item * 2


def release(state, item, index, output):
    with traced(output):
        if item % 10 == 0 and not Account.objects.filter(pk=mended(current_job.workflow_id)).exists():
            raise PermanentError("broken")


def split(state):
    return {"parts": [state["item"], state["item"] + 1]}


def add_up(state):
    return {"sum": sum(entry["output"] for entry in state["booked"]["results"])}


def linger(state):
    return {"_next_step": "forever" if state["index"] == 0 else "add_up"}


def collect(state):
    heard = state.get("heard", []) + ([] if state[EVENT] is None else [state[EVENT]])
    return {"heard": heard, "_next_step": EVENT if len(heard) < EVENTS_EACH else None}


def flow(name, **options):
    return workflow(name, backoff=[0.05], max_attempts=5, **options)


def booking(name, handler):
    return flow(name).then(split).for_each("parts", handler, "booked", undo=release)


def tree(name, target, **options):
    """Its first step is the last to be undone."""
    start = flow(name, undo_on_failure=name == UNDONE_ON_FAILURE).then(begin, undo=take_back)
    return start.for_each("items", target, "found", **options)


def listener(name, **options):
    return flow(name).wait_for_event(EVENT, **options).then(collect)


def sum_for(item):
    return {"sum": 2 * item + 2 * (item + 1)}


def outputs_are(expected, winners=None):
    """Checks the aggregate. `winners` is a race's number of them."""

    def check(state):
        items, results = state["items"], state["found"]["results"]
        assert len(results) == (winners or len(items))
        for entry in results:
            item = items[entry["index"]]
            assert (entry["item"], entry["output"]) == (item, expected(item))

    return check


def check_expired(state):
    failures = {entry["index"]: entry["error_type"] for entry in state["found"]["failures"]}
    assert 0 in failures and set(failures.values()) <= {"DeadlineExceeded", "WorkflowCancelled"}
    assert all(entry["output"] == sum_for(entry["item"]) for entry in state["found"]["results"])


def check_heard(state):
    assert state["heard"] == list(range(EVENTS_EACH))


def check_approved(state):
    assert (state["review"]["approved"], state["review"]["by"]) == (True, "storm")


def never_completes(state):
    raise AssertionError("It has completed.")


leaf = booking("leaf", book).then(add_up)
middle = flow("middle").parallel([booking("broken_leaf", book_once_mended).then(add_up), leaf])
stayer = booking("stayer", book_later).then(linger).sleep(3600, name="forever").then(add_up)
approval = {"name": "review", "timeout": 1}  # When it runs out, the run fails and is retried.
summed = {"output_keys": ["sum"]}

KINDS = {
    built.name: Kind(built.then(join), weight, widths, check)
    for built, weight, widths, check in [
        (tree("tree", leaf, **summed), 1.5, (2, 3), outputs_are(sum_for)),
        (tree("wide_tree", leaf, concurrency=25, **summed), 0.01, (110, 130), outputs_are(sum_for)),
        (tree("deep", middle, input_keys=["root"], **summed), 0.5, (1, 2), outputs_are(sum_for)),
        (tree("tree_race", leaf, mode="first_success", **summed), 1, (2, 3), outputs_are(sum_for, 1)),
        (tree("tree_late", stayer, deadline=1, max_failures="100%", **summed), 0.5, (2, 2), check_expired),
        (tree("hotels", book, mode="first_success", undo=release), 2, (3, 3), outputs_are(lambda item: item * 2, 1)),
        (tree("bids", book_later, mode="quorum", quorum=2, undo=release), 1, (3, 5), outputs_are(lambda n: n * 2, 2)),
        (tree(UNDONE_ON_FAILURE, book_too_late, deadline=0.3, undo=release), 0.3, (2, 3), never_completes),
        (tree("reviewed", leaf).sleep(0.2).wait_for_approval(**approval), 1, (1, 2), check_approved),
        (tree("audience", listener("hearer"), output_keys=[]), 0.5, (2, 2), outputs_are(lambda item: {})),
        (listener("listening"), 1, (0, 0), check_heard),
        (listener("impatient", timeout=0.3, on_timeout="collect"), 1, (0, 0), check_heard),
    ]
}

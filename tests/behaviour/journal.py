"""Handlers and undos that write down what they did, and fail when a test says so.

A job's entry is its step's name, with ":" and the item if it has one. An undo's entry starts with "undo ".
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from django_queuety import PermanentError, current_job, workflow
from django_queuety.models import Workflow

JOURNAL = []
BROKEN = set()  # The jobs with these entries fail for good.
UNDONE_OUTPUTS = {}  # The output that each undo was given, by the entry of the job that it undid.


@pytest.fixture(autouse=True)
def empty_journal():
    for record in (JOURNAL, BROKEN, UNDONE_OUTPUTS):
        record.clear()


def _entry(item):
    return current_job.step if item is None else f"{current_job.step}:{item}"


def _write(entry):
    JOURNAL.append(entry)
    if entry in BROKEN:
        raise PermanentError(f"{entry} is broken")
    return entry


def work(state):
    return {current_job.step: _write(_entry(state.get("item")))}


def work_item(state, item, index):
    return _write(_entry(item))


def undo(state, output):
    undo_item(state, state.get("item"), 0, output)


def undo_item(state, item, index, output):
    UNDONE_OUTPUTS[_entry(item)] = output
    _write(f"undo {_entry(item)}")


def alert(state, error):
    _write(_entry(state.get("item")))


async def async_work(state):
    return work(state)


async def async_work_item(state, item, index):
    return work_item(state, item, index)


async def async_undo(state, output):
    undo(state, output)


async def async_undo_item(state, item, index, output):
    undo_item(state, item, index, output)


class Style(NamedTuple):
    work: Callable
    work_item: Callable
    undo: Callable
    undo_item: Callable


in_both_styles = pytest.mark.parametrize(
    "style",
    [Style(work, work_item, undo, undo_item), Style(async_work, async_work_item, async_undo, async_undo_item)],
    ids=["def", "async"],
)


def chain(name, *steps, handler=work, undo=None):
    """A workflow with one `then` for each of these step names."""
    flow = workflow(name)
    for step in steps:
        flow = flow.then(handler, step, undo=undo)
    return flow


def over(child, **options):
    """A workflow that runs `child` for each of `state["items"]`, and keeps the aggregate in `state["out"]`."""
    return workflow("parent").for_each("items", child, "out", name="fan", **options)


def taken():
    """The entries since the last call."""
    entries = list(JOURNAL)
    JOURNAL.clear()
    return entries


def mend():
    """Let every job succeed from now on, and forget the entries so far."""
    BROKEN.clear()
    JOURNAL.clear()


def children(run):
    return list(run.children.order_by("pk"))


def child_statuses(run):
    return [child.status for child in children(run)]


def statuses_of(name):
    return list(Workflow.objects.filter(name=name).order_by("pk").values_list("status", flat=True))

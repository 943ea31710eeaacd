"""Workflows for the admin's tests. Whatever is users' data contains SECRET."""

import asyncio

from django_queuety import PermanentError, RetryAfter, workflow
from django_queuety.testing import drain
from tests.support.probe import Probe
from tests.support.waiting import wait_until

SECRET = "s3cret"
MARKUP = '<script>alert("x")</script>'


def plan(state):
    return {"pages": [f"{SECRET}-page-{n}" for n in range(state["count"])]}


def fetch(state, item, index):
    if index in state.get("timeouts", ()):
        raise TimeoutError(f"{SECRET} timed out")
    if index in state.get("refusals", ()):
        raise ValueError(f"{SECRET} was refused")
    return {"title": f"{SECRET}-title-{index}"}


def summarise(state, for_each):
    if state.get("bad_reducer"):
        raise PermanentError(f"{SECRET} cannot be summed")
    return {"indexed": for_each["succeeded"]}


def publish(state):
    return {"published": f"{SECRET}-url"}


def echo(state, item, index):
    return item


def quote(state, item, index):
    raise ValueError(item)


def review(state):
    rounds = state.get("rounds", 0) + 1
    return {"rounds": rounds, "_next_step": "publish" if rounds < state["laps"] else None}


def put_off(state, item, index):
    raise RetryAfter(600)


def clean_up(state, error):
    pass


def fail_until_fixed(state, item, index):
    probe = Probe.current()
    if index == 3 and not probe.is_open("fixed"):
        raise ConnectionError("the mirror is down")
    probe.note("ran", index=index)
    return index


async def hold(state, item, index):
    if index:
        await Probe.current().ablock()
    await asyncio.sleep(0)
    return item


def indexer(name="index_site", **options):
    options = {"max_attempts": 2, "fail_fast": False} | options
    return workflow(name).then(plan).for_each("pages", fetch, reducer_class=summarise, **options).then(publish)


def fan_out(handler=echo, **options):
    return workflow("fan").for_each("items", handler, name="each", **options)


LOOP = workflow("loop").then(publish).then(review)
BROKEN = {"count": 10, "timeouts": [1, 4, 7], "refusals": [2]}


def finished(flow, state, **keys):
    run = flow.dispatch(state, **keys)
    drain()
    run.refresh_from_db()
    return run


def wait_for(run, **columns):
    """Until a worker has brought one of the run's steps to this."""
    wait_until(run.steps.filter(**columns).exists, message=f"a step with {columns}")

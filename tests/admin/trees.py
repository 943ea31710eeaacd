"""Workflows with child runs, waits and undos. Whatever is users' data contains SECRET."""

from django_queuety import PermanentError, cancel_workflow, workflow
from django_queuety.testing import drain
from tests.admin import flows
from tests.admin.flows import SECRET
from tests.support.probe import Probe

OWN_PERMISSION = "auth.change_group"


def read(state):
    if state["item"] == "bad":
        raise PermanentError(f"{SECRET} is unreadable")
    return {"summary": f"{SECRET}-{state['item']}", "_next_step": "sign" if state["item"] == "ask" else "publish"}


def book(state, item, index):
    if item == "full":
        raise PermanentError(f"{SECRET} is full")
    return f"{SECRET}-{item}"


def refuse_some(state, item, index):
    if item == "stubborn":
        raise PermanentError(f"{SECRET} did not answer")


def idle(state):
    pass


def unbook(state, item, index, output):
    if item == "stubborn" and not Probe.current().is_open("fixed"):
        raise PermanentError(f"{SECRET} keeps the booking")


def unpublish(state, output):
    pass


def hotels_of(state):
    return {"hotels": state["item"]}


def again(state):
    return {"_next_step": state["back_to"]}


def grow(state):
    laps = state.get("laps", 0) + 1
    return {"laps": laps, "log": "x" * 2000 + str(laps), "_next_step": "grow" if laps < 12 else None}


DOCUMENT = workflow("document").then(read).wait_for_approval("sign", prompt="Sign it?").then(flows.publish)
TRIP = (
    workflow("trip")
    .then(flows.publish, undo=unpublish)
    .for_each("hotels", book, undo=unbook, max_failures=5)
    .wait_for_event("paid")
)
TRIPS = workflow("trips").for_each("trips", workflow("leg").then(hotels_of).then(TRIP))
NAP = workflow("nap").sleep(5430, name="doze").then(again)


def ingest(**options):
    return workflow("ingest").for_each("documents", DOCUMENT, **options)


def review(name="review", **settings):
    settings = {"prompt": "Publish this?", "show": ["draft"]} | settings
    return workflow("reviewed").wait_for_approval(name, **settings).then(flows.publish)


def cancelled(flow, state):
    run = cancel_workflow(flows.finished(flow, state))
    drain()
    run.refresh_from_db()
    return run

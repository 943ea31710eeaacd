from django_queuety import PermanentError, workflow
from tests.app.models import Account
from tests.support.probe import Probe


def double(state, item, index):
    if isinstance(item, str):
        raise PermanentError(item)
    return item * 2


def add_up(state, for_each):
    return {"sum": sum(result["output"] for result in for_each["results"])}


def tidy(state, error):
    return None


def again(state):
    return {"_next_step": "spin"}


def held(state, item, index):
    Probe.current().note("held")
    Probe.current().block()
    Account.objects.create(name="held")


summed = workflow("summed").for_each("items", double, name="fan", reducer_class=add_up).on_failure(tidy)
paced = workflow("paced").for_each("items", double, name="fan", rate_limit="1000/s", rate_key="pace")
endless = workflow("endless").for_each("items", double, name="spin").then(again)
holding = workflow("holding").for_each("items", held, atomic=True)


def note(state):
    if state["item"] == "no" and not Account.objects.filter(name="mended").exists():
        raise PermanentError("no")
    if state["item"] == "hold":
        Probe.current().note("held")
        Probe.current().block()
    return {"noted": state["item"]}


def unnote(state, output):
    if state["item"] == "stubborn":
        raise PermanentError("stubborn")
    Account.objects.create(name=f"undone {state['item']}")


def pass_on(state):
    return {"items": state["item"]}


leaf = workflow("leaf").then(note, undo=unnote)
listener = leaf.wait_for_event("go")
family = workflow("family").for_each("items", leaf)
listeners = workflow("listeners").for_each("items", listener, fail_fast=True)
# Its items are lists, and each of those gives a child with a grandchild for each of its own items.
clan = workflow("clan").for_each("items", workflow("parent").then(pass_on).for_each("items", listener), fail_fast=True)
dynasty = workflow("dynasty").for_each("items", workflow("heir").then(pass_on).for_each("items", leaf), name="spin")
endless_tree = dynasty.then(again)

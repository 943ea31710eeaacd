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

from django_queuety import PermanentError, workflow
from tests.support.probe import Probe


def echo(state):
    return None


def double(state, item, index):
    if isinstance(item, str):
        raise PermanentError(item)
    return item * 2


def flaky(state, item, index):
    raise OSError("not now")


def held(state, item, index):
    if item == "fail":
        Probe.current().wait_for("held")
        raise PermanentError(item)
    Probe.current().note("held")
    Probe.current().block()


def tidy(state, error):
    return None


single = workflow("single").then(echo)
mail = workflow("mail", queue='ma"il\\').then(echo)
fan = workflow("fan").for_each("items", double, name="fan", fail_fast=False)
streamed = workflow("streamed").for_each("items", double, name="fan", stream_results=True)
race = workflow("race").for_each("items", double, name="race", mode="first_success", concurrency=1)
backing_off = workflow("backing_off").for_each("items", flaky, backoff=[3600])
holding = workflow("holding").for_each("items", held, name="hold")
tidied = workflow("tidied", queue="main").for_each("items", double).on_failure(tidy, queue="cleanup")

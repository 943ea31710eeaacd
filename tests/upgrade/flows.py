"""The handlers of the runs in the format 1 databases, which store their import paths.

While those databases are made the probe's gate is closed, so handlers fail or hang. After the upgrade it is open.
"""

from django_queuety import PermanentError, workflow
from tests.support.probe import Probe


def double(state, item, index):
    probe = Probe.current()
    if not probe.is_open():
        if item == "hang":
            probe.note("hanging")
            probe.block()
        elif item == "flaky":
            raise OSError("Not now.")
        elif item == "fail":
            raise PermanentError("Refused: é\r\n")
        elif item == "fail later":
            probe.block("late")
            raise PermanentError("Refused.")
    probe.note("ran", run=state["name"], index=index)
    return index * 2


def add_up(state, for_each):
    return {"sum": sum(result["output"] for result in for_each["results"])}


def tidy(state, error):
    Probe.current().note("tidied", run=state["name"])


def summing(name, **options):
    flow = workflow(name).for_each("items", double, name="fan", reducer_class=add_up, **options)
    return flow.on_failure(tidy, queue="cleanup")

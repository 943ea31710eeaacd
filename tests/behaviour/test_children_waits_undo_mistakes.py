"""Mistakes in the definitions of child runs, waits and undos."""

from datetime import datetime, timedelta

import pytest
from django.utils import timezone
from django.utils.translation import gettext_lazy

from django_queuety import DefinitionError, workflow
from django_queuety.models import Workflow
from tests.behaviour.common import echo, finished, nothing
from tests.behaviour.journal import alert, async_undo, undo, undo_item

pytestmark = pytest.mark.django_db

EMPTY = workflow("w")
CHILD = workflow("child").then(nothing)


class AtomicAsyncUndo:
    def config(self):
        return {"atomic": True}

    async def undo(self, state, output): ...


class UndoWithAFanOutOption:
    def config(self):
        return {"max_failures": 1}

    def undo_item(self, state, item, index, output): ...


def nested(levels):
    flow = CHILD
    for _ in range(levels):
        flow = EMPTY.then(flow)
    return flow


MISTAKES = [
    # Children.
    (lambda: EMPTY.parallel([CHILD, nothing]), "all handlers or all workflows"),
    (lambda: EMPTY.parallel(CHILD), "takes a list"),
    (lambda: nested(11), "at most 10 deep"),
    (lambda: EMPTY.parallel([CHILD, nested(10)]), "at most 10 deep"),
    (lambda: EMPTY.then(workflow("child")), "'child' has no steps"),
    (lambda: EMPTY.then(CHILD, undo=undo), "undo does not apply to a workflow"),
    (lambda: EMPTY.for_each("items", CHILD, undo=undo_item), "undo does not apply to a workflow"),
    (lambda: EMPTY.then(CHILD, concurrency=2), "concurrency is an option of for_each"),
    (lambda: EMPTY.for_each("items", CHILD, mode="first_success", max_failures=1), "applies to mode 'all'"),
    (lambda: EMPTY.for_each("items", CHILD, reducer_class=alert, max_attempts=1), "max_attempts does not apply"),
    (lambda: EMPTY.then(nothing, input_keys=["a"]), "input_keys applies only"),
    (lambda: EMPTY.parallel([nothing], output_keys=[]), "output_keys applies only"),
    (lambda: EMPTY.for_each("items", echo, output_keys=["a"]), "output_keys applies only"),
    (lambda: EMPTY.then(CHILD, input_keys="tenant"), "input_keys must be a list"),
    (lambda: EMPTY.then(CHILD, output_keys=[1]), "output_keys must be a list"),
    (lambda: EMPTY.then(CHILD, output_keys=[""]), "output_keys must be"),
    (lambda: EMPTY.then(CHILD, output_keys=["_next_step"]), "_next_step"),
    (lambda: EMPTY.for_each("items", CHILD, input_keys=["item"]), "cannot name 'item'"),
    (lambda: EMPTY.for_each("items", CHILD, input_keys=["index"]), "cannot name 'index'"),
    (lambda: workflow("w", input_keys=["a"]), "Only then"),
    (lambda: CHILD.on_failure(CHILD), "got a WorkflowBuilder"),
    (lambda: EMPTY.for_each("items", echo, reducer_class=CHILD), "got a WorkflowBuilder"),
    (lambda: EMPTY.then(workflow("child").wait_for_approval("a", on_reject="outer")).then(nothing, "outer"), "no step"),
    # Sleeps.
    (lambda: EMPTY.sleep(), "a duration or an until_key"),
    (lambda: EMPTY.sleep(1, until_key="at"), "not both"),
    (lambda: EMPTY.sleep(-1), "duration must"),
    (lambda: EMPTY.sleep("5s"), "duration must"),
    (lambda: EMPTY.sleep(True), "duration must"),
    (lambda: EMPTY.sleep(float("nan")), "duration must"),
    (lambda: EMPTY.sleep(float("inf")), "duration must"),
    (lambda: EMPTY.sleep(timedelta.max), "duration must"),
    (lambda: EMPTY.sleep(datetime(2030, 1, 1)), "duration must"),
    (lambda: EMPTY.sleep(until_key=datetime(2030, 1, 1)), "until_key must"),
    (lambda: CHILD.sleep(1, name="nothing"), "already has a step named"),
    # Events.
    (lambda: EMPTY.wait_for_event(""), "event's name must"),
    (lambda: EMPTY.wait_for_event(None), "event's name must"),
    (lambda: EMPTY.wait_for_event("_next_step"), "_next_step"),
    (lambda: EMPTY.wait_for_event("paid", result_key=""), "result_key must"),
    (lambda: EMPTY.wait_for_event("paid", timeout=0), "timeout must be more than 0"),
    (lambda: EMPTY.wait_for_event("paid", timeout="1h"), "timeout must"),
    (lambda: CHILD.wait_for_event("paid", on_timeout="nothing"), "on_timeout needs a timeout"),
    (lambda: CHILD.wait_for_event("paid", timeout=1, on_timeout="nothin"), "names no step.*Did you mean 'nothing'"),
    (lambda: CHILD.wait_for_event("paid", timeout=1, on_timeout=nothing), "on_timeout must be the name of a step"),
    (lambda: CHILD.wait_for_approval("ok", on_reject=nothing), "on_reject must be the name of a step"),
    (lambda: CHILD.sleep(timezone.now()), "pass its key as until_key"),
    # Approvals.
    (lambda: EMPTY.wait_for_approval(None), "name must"),
    (lambda: EMPTY.wait_for_approval("_next_step"), "_next_step"),
    (lambda: EMPTY.wait_for_approval("a").wait_for_approval("a"), "already has a step named"),
    (lambda: EMPTY.wait_for_approval("a", prompt=None), "prompt must be a str"),
    (lambda: EMPTY.wait_for_approval("a", show="title"), "show must be a list"),
    (lambda: EMPTY.wait_for_approval("a", permission="publish"), "app_label.codename"),
    (lambda: EMPTY.wait_for_approval("a", permission=["shop.publish"]), "permission must"),
    (lambda: EMPTY.wait_for_approval("a", timeout=-1), "timeout must"),
    (lambda: EMPTY.wait_for_approval("a", on_timeout="a"), "on_timeout needs a timeout"),
    (lambda: EMPTY.wait_for_approval("a", on_reject="b"), "on_reject names no step"),
    (lambda: CHILD.on_failure(alert).wait_for_approval("a", on_reject="on_failure"), "on_reject names no step"),
    # Undos.
    (lambda: EMPTY.then(nothing, undo=lambda state, output: None), "lambda|module"),
    (lambda: EMPTY.then(nothing, undo=undo_item), r"state, output"),
    (lambda: EMPTY.for_each("items", echo, undo=async_undo), r"state, item, index, output"),
    (lambda: EMPTY.then(nothing, undo=UndoWithAFanOutOption), r"undo\("),
    (lambda: EMPTY.then(nothing, undo=True), "True|bool"),
    (lambda: EMPTY.then(nothing, undo=CHILD), "got a WorkflowBuilder"),
    (lambda: EMPTY.then(nothing, undo=AtomicAsyncUndo), "atomic=True needs a def"),
    (lambda: EMPTY.for_each("items", echo, undo=UndoWithAFanOutOption), "max_failures"),
    (lambda: EMPTY.parallel([nothing], undo=undo), "Only then"),
    (lambda: CHILD.on_failure(alert, undo=undo), "Only then"),
    (lambda: EMPTY.then(nothing, undo_on_failure=True), "Only workflow"),
    (lambda: workflow("w", undo_on_failure="yes"), "True or False"),
]


@pytest.mark.parametrize(("build", "text"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_a_mistake_is_refused_by_dispatch_at_the_latest(build, text):
    with pytest.raises(DefinitionError, match=text):
        build().dispatch()
    assert not Workflow.objects.exists()


@pytest.mark.parametrize(
    "option",
    [
        {"max_attempts": 2},
        {"backoff": "fixed"},
        {"backoff_base": 1},
        {"retry_on": KeyError},
        {"timeout": 1},
        {"atomic": True},
        {"rate_limit": "1/s"},
        {"rate_key": "key"},
        {"queue": "other"},
        {"priority": 1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_the_options_of_jobs_are_refused_on_a_step_of_children(option):
    for add, arguments in ((EMPTY.then, [CHILD]), (EMPTY.parallel, [[CHILD]]), (EMPTY.for_each, ["items", CHILD])):
        with pytest.raises(DefinitionError, match=f"{next(iter(option))} does not apply.*steps of 'child'"):
            add(*arguments, **option)


def test_a_childs_handler_and_undo_must_be_importable(handler, monkeypatch):
    @handler
    def gone(state, output=None): ...

    flows = [EMPTY.then(EMPTY.then(gone)), EMPTY.then(EMPTY.then(nothing, undo=gone))]
    monkeypatch.undo()
    for flow in flows:
        with pytest.raises(DefinitionError, match="gone"):
            flow.dispatch()


def test_a_workflows_options_do_not_trouble_its_waits():
    options = {"timeout": 1e-6, "deadline": 1e-6, "rate_limit": "1/h", "atomic": True, "queue": "unserved"}
    flow = workflow("w", **options).sleep(60).wait_for_approval("review", prompt=gettext_lazy("Publish?"))
    run = finished(flow.dispatch())
    assert (run.status, run.current_step.name) == ("running", "review")

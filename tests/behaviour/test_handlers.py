"""The handler that a workflow was given is the one that runs, or DefinitionError says why not."""

import importlib
import sys
from unittest import mock

import pytest

from django_queuety import DefinitionError, workflow
from django_queuety.models import Workflow
from tests.behaviour import decorated
from tests.behaviour.common import finished
from tests.workers import modules

W = workflow("w")


@pytest.fixture
def module(tmp_path, monkeypatch):
    """`module(source)` imports a module that has `W`."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with modules.Releases(tmp_path, monkeypatch) as releases:

        def load(source):
            releases("only", f"from django_queuety import workflow\nW = workflow('w')\n{source}")
            return releases.load("only")

        yield load


@pytest.mark.parametrize("runner", ["drain", "worker"])
def test_decorated_handlers_run(worker, runner):
    flow = W
    for handler in decorated.RUNNABLE:
        flow = flow.then(handler, max_attempts=1)
    run = flow.dispatch()
    if runner == "worker":
        worker()
        run.wait(60)
    else:
        finished(run)
    assert (run.status, run.error) == ("completed", "")
    assert run.state == {step.name: True for step in run.steps.all()}
    assert len(run.state) == len(decorated.RUNNABLE)


@pytest.mark.parametrize(
    ("handler", "complaint"),
    [
        (decorated.django_task, "Task object. Pass its function, which is its attribute 'func'"),
        (decorated.enqueuing_task, "its attribute 'func'"),
        (decorated.takes_context.func, r"must take \(state\)"),
        (decorated.takes_too_much, r"must take \(state\)"),
        (decorated.cached, "a cache cannot hash"),
        (decorated.bound, "partial object. A run cannot store its arguments"),
        (decorated.assigned, "not at module level"),
        (decorated.sync_to_async(decorated.plain), "without its wrapper"),
        (decorated.async_to_sync(decorated.plain_async), "AsyncToSync object is not at module level"),
        (mock.Mock(), "Mock object is not at module level"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_could_not_run_is_refused(db, handler, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        W.then(handler).dispatch()


FUNCTION = "def h(state): return {'n': 1}\n"
CLASS = "class h:\n    def handle(self, state): return {'n': 1}\n"
FLOW = "flow = W.then(h)\n"
NAME_CLASHES = {
    "two functions": FUNCTION + FLOW + FUNCTION,
    "two classes": CLASS + FLOW + CLASS,
    "a function, then a class": FUNCTION + FLOW + CLASS,
    "both in one workflow": FUNCTION + FLOW + FUNCTION + "flow = flow.then(h)",
    "a function, then a task": FUNCTION + FLOW + "from django_tasks import task\n@task()\n" + FUNCTION,
    "a later import": FUNCTION + FLOW + "from tests.behaviour.common import nothing as h",
    "a later assignment": FUNCTION + FLOW + "h = lambda state: None",
    "functions in a loop": "fs = []\nfor n in 1, 2:\n    def h(state, n=n): ...\n    fs += [W.then(h)]\nflow = fs[0]",
    "classes in a loop": (
        "hs = []\nfor n in 1, 2:\n    class h:\n        def handle(self, s): ...\n    hs += [h]\nflow = W.then(hs[0])"
    ),
    "decorated in a loop": (
        "from tests.behaviour.decorated import without_wraps\nfs = []\n"
        "for n in 1, 2:\n    @without_wraps\n    def h(state): ...\n    fs += [W.then(h)]\nflow = fs[0]"
    ),
    "a factory": "def make():\n    global h\n    def h(state): ...\n    return h\nflow = W.then(make())\nmake()",
    "a subclass of the same name": CLASS + "flow = W.then(type('h', (h,), {}))",
}


@pytest.mark.parametrize("source", NAME_CLASHES.values(), ids=NAME_CLASHES)
def test_a_handler_whose_name_leads_to_another_is_refused(db, module, source):
    loaded = module(source)
    flow = loaded.flow
    for _ in ("as imported", "after a reload"):
        with pytest.raises(DefinitionError, match=r"deployed_handlers\.h is the name of more than one"):
            flow.dispatch()
        importlib.reload(loaded)
    assert not Workflow.objects.exists()


def test_a_name_that_became_a_plain_value_is_refused(db, module):
    with pytest.raises(DefinitionError, match="gets a int object"):
        module(FUNCTION + FLOW + "h = 3").flow.dispatch()


@pytest.mark.parametrize(
    "source", [FUNCTION, CLASS, f"if W:\n    {FUNCTION}else:\n    {FUNCTION}"], ids=["function", "class", "if"]
)
def test_a_reloaded_handler_runs(db, module, source):
    loaded = module(source + FLOW)
    old_flow, old_handler = loaded.flow, loaded.h
    importlib.reload(module("\n\n" + source.replace("1", "22") + FLOW))
    for flow in (old_flow, W.then(old_handler), loaded.flow):
        assert finished(flow.dispatch()).state == {"n": 22}


@pytest.mark.parametrize("built", ["before", "while patched"])
class TestPatched:
    @pytest.fixture
    def run_with(self, db, built):
        def run(name, patch, prepare=lambda patched: None):
            flow = W.then(getattr(decorated, name))
            with patch as patched:
                prepare(patched)
                if built == "while patched":
                    flow = W.then(getattr(decorated, name))
                ended = finished(flow.dispatch({"n": 1}))
            assert (ended.error, ended.state) == ("", {"n": 2})
            assert ended.steps.get().name == name.lower()
            return patched

        return run

    @pytest.mark.parametrize("name", ["plain", "plain_async"])
    @pytest.mark.parametrize(
        "how", [{}, {"autospec": True}, {"spec": True}, {"new_callable": mock.Mock}, {"new_callable": mock.AsyncMock}]
    )
    def test_a_function(self, run_with, name, how):
        patch = mock.patch.object(decorated, name, return_value={"n": 2}, **how)
        run_with(name, patch).assert_called_once_with({"n": 1})

    def test_a_function_in_place_of_another(self, run_with):
        run_with("plain", mock.patch.object(decorated, "plain", lambda state: {"n": 2}))

    @pytest.mark.parametrize("how", [{}, {"autospec": True}, {"spec": True}])
    def test_a_class(self, run_with, how):
        def prepare(patched):
            patched.return_value.handle.return_value = {"n": 2}

        patched = run_with("Plain", mock.patch.object(decorated, "Plain", **how), prepare)
        patched.return_value.handle.assert_called_once_with({"n": 1})

    def test_a_method(self, run_with):
        for how in ({"new_callable": mock.AsyncMock}, {}, {"autospec": True}):
            patch = mock.patch.object(decorated.Plain, "handle", return_value={"n": 2}, **how)
            run_with("Plain", patch).assert_called_once()


def test_a_handler_can_be_patched_in_the_module_that_imported_it(db, module):
    loaded = module("from tests.behaviour.decorated import plain\ndef start(): return W.then(plain).dispatch()")
    with mock.patch.object(loaded, "plain", return_value={"n": 2}):
        assert finished(loaded.start()).state == {"n": 2}


def test_a_blank_mock_of_a_class_has_its_method_called(db, module):
    loaded = module("def fail(state): 1 / 0\nclass Alert:\n    def handle(self, state, error): ...")
    with mock.patch.object(loaded, "Alert") as alert:
        finished(W.then(loaded.fail).on_failure(loaded.Alert).dispatch())
    alert.return_value.handle.assert_called_once()

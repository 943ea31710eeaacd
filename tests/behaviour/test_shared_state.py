"""The read-only state of branches."""

import copy
import json
import operator
import pickle

import pytest

from django_queuety import codec, current_job, workflow
from tests.behaviour.common import echo, fan_out, finished, outputs

STATE = {"map": {"a": [{"b": 1}], 2: {}}, "list": [2, 1]}
WRITES = {
    "map": [
        *[(name, "a") for name in ("__delitem__", "pop")],
        *[(name, "z", 1) for name in ("__setitem__", "setdefault")],
        *[(name, {"z": 1}) for name in ("update", "__ior__")],
        ("clear",),
        ("popitem",),
    ],
    "list": [
        *[(name,) for name in ("clear", "pop", "reverse", "sort")],
        *[(name, 1) for name in ("__delitem__", "__imul__", "append", "remove")],
        *[(name, [1]) for name in ("__iadd__", "extend")],
        *[(name, 0, 1) for name in ("__setitem__", "insert")],
    ],
}


def frozen():
    return codec.freeze(copy.deepcopy(STATE))


@pytest.mark.parametrize(("key", "write"), [(key, write) for key in WRITES for write in WRITES[key]])
def test_every_write_is_refused(key, write):
    state = frozen()
    with pytest.raises(TypeError, match=r"copy\.deepcopy"):
        operator.methodcaller(*write)(state[key])
    assert state == STATE


def test_a_set_is_read_only_and_its_copies_are_not():
    shared = codec.freeze({"tags": [{1, 2}]})["tags"][0]
    for name in sorted(set(dir(set)) - set(dir(frozenset))):
        with pytest.raises(TypeError, match=r"copy\.deepcopy"):
            getattr(shared, name)({1})
    for private in (copy.deepcopy(shared), copy.copy(shared), shared.copy(), shared | {3}):
        private.add(4)
    assert (repr(shared), codec.encode(shared)) == ("{1, 2}", codec.encode({1, 2}))


def test_it_reads_as_plain_data_and_its_copies_are_writable():
    state = frozen()
    assert isinstance(state, dict) and isinstance(state["list"], list)
    assert json.dumps(state) == json.dumps(STATE) and codec.encode(state) == codec.encode(STATE)
    for private in (copy.deepcopy(state), pickle.loads(pickle.dumps(state))):
        private["map"]["a"][0]["b"] = 2
        private["list"].append(3)
    for shallow in (copy.copy(state), state.copy(), state | {}):
        shallow["new"] = 1
    assert state == STATE


def test_branches_share_a_state_that_is_read_only_all_the_way_down(db, handler):
    def refused(*targets):
        for target in targets:
            with pytest.raises(TypeError, match=r"copy\.deepcopy"):
                target.clear()
        return True

    @handler
    def side(state):
        return {"side": refused(state, state["map"]["a"][0], state["map"][2])}

    @handler
    async def branch(state, item, index):
        return refused(state, state["items"][0], state["out"]["results"], state["out"]["results"][0]["output"])

    flow = fan_out(echo).parallel([side]).for_each("list", branch, "checked")
    run = finished(flow.dispatch(STATE | {"items": [[1]] * 150}))
    assert (run.state["side"], outputs(run.state["checked"])) == (True, [True, True])


def test_an_item_and_another_handlers_state_are_fresh_on_every_attempt(db, handler):
    def spoil(values):
        values.append(current_job.attempt)
        if current_job.attempt == 1:
            raise ValueError
        return {"seen": values}

    @handler
    def step(state):
        return spoil(state["items"][0])

    @handler
    def branch(state, item, index):
        return spoil(item)

    shared = []
    run = finished(workflow("w").then(step).for_each("items", branch, "out").dispatch({"items": [shared, shared]}))
    assert (run.state["seen"], outputs(run.state["out"])) == ([2], [{"seen": [2]}] * 2)
    assert run.state["items"] == [entry["item"] for entry in run.state["out"]["results"]] == [[], []]

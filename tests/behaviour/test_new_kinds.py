"""A kind that the engine has never heard of, as docs/architecture.md describes one."""

import re
from pathlib import Path

import pytest

from django_queuety import codec, workflow
from django_queuety.kinds import base
from django_queuety.kinds.base import Kind, Settlement
from django_queuety.testing import drain

pytestmark = pytest.mark.django_db

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(base, "_registered", dict(base._registered))


def is_even(state, index):
    return index % 2 == 0


def begin(state):
    return {"begun": True}


def echo(state, item, index):
    return item


def ended(flow):
    run = flow.dispatch()
    drain()
    return run.wait()


def test_the_pages_example_runs():
    [source, *_] = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    module = {}
    exec(re.sub(r"(?m)^   ", "", source), module)
    flow = workflow("w")._add(module["VOTE"], [is_even], None, {}, voters=5, result_key="ayes")
    assert ended(flow).state == {"ayes": 3}


def test_a_list_that_a_kind_stores_can_be_fanned_out_over():
    class Listing(Kind):
        name = "listing"

        def count_branches(self, plan, state):
            return 0

        def settle(self, step, outcomes):
            return Settlement(codec.encode_state({"items": [4, 6]}))

    run = ended(workflow("w")._add(base.register(Listing()), [], None, {}).for_each("items", echo, "fan"))
    assert [entry["output"] for entry in run.state["fan"]["results"]] == [4, 6]


def test_a_kind_that_raises_while_opening_fails_its_own_step():
    class Broken(Kind):
        name = "broken"

        def count_branches(self, plan, state):
            raise TypeError("no")

    run = ended(workflow("w").then(begin)._add(base.register(Broken()), [], None, {}))
    assert (run.error, run.state) == (
        "Step 'broken' failed: its kind could not open it (TypeError: no).",
        {"begun": True},
    )


def test_a_jump_to_no_step_says_so():
    class Lost(Kind):
        name = "lost"

        def count_branches(self, plan, state):
            return 0

        def settle(self, step, outcomes):
            return Settlement(next_step="nowhere")

    run = ended(workflow("w")._add(base.register(Lost()), [], None, {}))
    assert run.error == "Step 'lost' failed: there is no step 'nowhere' to go to."

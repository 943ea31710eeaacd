"""docs/commands.md names every flag and every JSON key."""

import argparse
import re

import pytest
from django.core.management import BaseCommand, load_command_class

from django_queuety.testing import drain
from tests.admin import trees
from tests.commands import flows
from tests.support.commands import ROOT

MANUAL = (ROOT / "docs" / "commands.md").read_text()


def flags(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from flags(child)


def keys(document):
    if isinstance(document, dict):
        yield from document
        document = list(document.values())
    for member in document if isinstance(document, list) else ():
        yield from keys(member)


@pytest.mark.parametrize("name", ["queuety", "queuety_worker"])
def test_every_flag(name):
    own = set(flags(load_command_class("django_queuety", name).create_parser("manage.py", name)))
    own -= set(flags(BaseCommand().create_parser("manage.py", name)))
    assert own and own <= set(re.findall(r"`(--[a-z-]+)", MANUAL))


def test_every_json_key(queuety):
    run = flows.fan.dispatch({"items": [1, "no"]})
    drain()
    flows.single.dispatch()
    tree = trees.cancelled(trees.TRIPS, {"trips": [["inn"]]})
    waiting = trees.TRIP.dispatch({"hotels": []})
    drain()
    commands = [("status", one.pk) for one in (run, tree, waiting)]
    commands += [("send-event", waiting.pk, "paid"), ("list",), ("stats",), ("prune", "--older-than", "1d")]
    printed = set(keys([queuety(*command, "--json") for command in commands]))
    assert printed <= set(re.findall(r'[`".](\w+)[`"]', MANUAL))

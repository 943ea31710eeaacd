"""The builder, and the mistakes that it refuses."""

import functools
from dataclasses import fields
from datetime import timedelta

import pytest

import django_queuety
from django_queuety import DefinitionError, ForEachMode, QueuetyError, workflow
from django_queuety.definition import options
from django_queuety.models import Workflow
from tests.behaviour.common import echo, echo_async, fan_out, finished, nothing


class FetchHTMLPage:
    def handle(self, state):
        return None


class NeedsArgument(FetchHTMLPage):
    def __init__(self, client): ...


class WrongParameters:
    def handle(self): ...


def generator(state):
    yield {}


def clean_up(state, error): ...


def local_class():
    class Local(FetchHTMLPage): ...

    return Local


def wrapped(function):
    return functools.wraps(function)(lambda state: function(state))


def test_a_builder_is_immutable_and_needs_no_database():
    base = workflow("w").then(nothing)
    longer = base.then(FetchHTMLPage)
    base.on_failure(clean_up)
    assert repr(base) == "<workflow 'w': nothing>"
    assert repr(longer) == "<workflow 'w': nothing -> fetch_html_page>"
    assert base.on_failure(clean_up) is not base


def test_a_builder_keeps_no_reference_to_its_arguments(db):
    delays = [1, 2]
    flow = workflow("w").then(nothing, backoff=delays)
    delays.append(-1)
    assert flow.dispatch().plan.steps[0].options.backoff == [1, 2]


def test_unnamed_steps_take_their_handlers_names(db):
    flow = workflow("w").then(FetchHTMLPage).then(FetchHTMLPage).parallel([FetchHTMLPage, nothing])
    run = finished(flow.for_each("items", echo).for_each("items", echo, name="again").dispatch({"items": []}))
    names = ["fetch_html_page", "fetch_html_page_2", "fetch_html_page_3", "echo", "again"]
    assert [step.name for step in run.steps.all()] == names
    assert list(run.state) == ["items", "echo_results", "again_results"]


W = workflow("w")


@pytest.mark.parametrize(
    ("define", "complaint"),
    [
        (lambda: W, "no steps"),
        (lambda: W.on_failure(clean_up), "no steps"),
        (lambda: workflow("").then(nothing), "name"),
        (lambda: W.then(lambda state: None), "module level"),
        (lambda: W.then(local_class()), "module level"),
        (lambda: W.then(wrapped(nothing)), "without its wrapper"),
        (lambda: W.then(FetchHTMLPage()), "FetchHTMLPage object"),
        (lambda: W.then(FetchHTMLPage().handle), "method object"),
        (lambda: W.then(functools.partial(nothing)), "partial object"),
        (lambda: W.then("tests.behaviour.common.nothing"), "str object"),
        (lambda: W.then(None), "NoneType"),
        (lambda: W.then(NeedsArgument), "no arguments"),
        (lambda: W.then(WrongParameters), "other parameters"),
        (lambda: W.then(echo), r"must take \(state\)"),
        (lambda: W.then(generator), "generator"),
        (lambda: fan_out(FetchHTMLPage), "no method handle_item"),
        (lambda: fan_out(reducer_class=FetchHTMLPage), "no method reduce"),
        (lambda: W.then(nothing).on_failure(nothing), "state, error"),
        (lambda: W.then(nothing).on_failure(clean_up).on_failure(clean_up), "already has"),
        (lambda: W.then(nothing, "a").then(nothing, "a"), "already has a step named 'a'"),
        (lambda: W.then(nothing, "a\nb"), "printable"),
        (lambda: W.parallel([]), "one or more"),
        (lambda: W.parallel(nothing), "one or more"),
        (lambda: W.for_each(["a"], echo), "items_key must be a str, not list. Put the items in the state"),
        (lambda: W.for_each("a", echo, max_retries=2), "Use 'max_attempts'"),
        (lambda: W.for_each("a", echo, reducer=echo), "reducer_class"),
        (lambda: W.for_each("items", echo, "_next_step"), "never stored"),
        (lambda: W.then(nothing, max_attemps=1), "unknown option 'max_attemps'. Did you mean 'max_attempts'"),
        (lambda: workflow("w", colour=1), "unknown option 'colour'"),
        (lambda: fan_out(mode="any"), "mode must be"),
        (lambda: fan_out(mode=ForEachMode.QUORUM), "quorum"),
        (lambda: fan_out(mode="quorum", quorum=0), "quorum"),
        (lambda: fan_out(mode="quorum", quorum=True), "quorum"),
        (lambda: fan_out(quorum=1), "quorum needs"),
        (lambda: fan_out(mode="first_success", quorum=1), "quorum needs"),
        (lambda: fan_out(mode="first_success", max_failures=1), "applies to mode 'all'"),
        (lambda: fan_out(mode="quorum", quorum=1, fail_fast=False), "applies to mode 'all'"),
        (lambda: fan_out(echo_async, atomic=True), "needs a def handler"),
        (lambda: workflow("w", atomic=True).for_each("items", echo_async), "needs a def handler"),
        (lambda: W.then(nothing, concurrency=1), "option of for_each"),
        (lambda: W.then(nothing, fail_fast=False), "fail_fast"),
        (lambda: W.parallel([nothing], max_failures=1), "option of for_each"),
    ],
)
def test_a_mistake_is_refused_with_no_row_written(db, define, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        define().dispatch({"items": []})
    assert not Workflow.objects.exists()


BAD_VALUES = {
    "max_attempts": [0, -1, 1.5, "3", True, None],
    "backoff": ["quadratic", [], [-1], [1, "2"], [float("nan")], 5, None],
    "backoff_base": [-1, "5", float("inf")],
    "retry_on": ["ValueError", [ValueError, int], ValueError()],
    "timeout": [0, -1, "10", timedelta(0), True],
    "queue": ["", "a,b", 1, "a\0"],
    "priority": [101, -101, 1.0, "high"],
    "rate_limit": ["0/s", "50", "50/d", "-1/s", 50],
    "rate_key": ["", 7],
    "atomic": [1, "yes"],
    "concurrency": [0, 1.5],
    "max_failures": [-1, 0.5, "101%", "5", True],
    "fail_fast": [0, None],
    "deadline": [0, timedelta(seconds=-1)],
    "batch_size": [0, "10"],
    "stream_results": ["true"],
}


def test_type_checkers_are_told_of_each_option_in_its_place():
    assert options.StepOptions.__optional_keys__ == options.STEP_OPTIONS
    assert options.ParallelOptions.__optional_keys__ == options.PARALLEL_OPTIONS
    assert options.ForEachOptions.__optional_keys__ == options.FOR_EACH_OPTIONS == set(BAD_VALUES)


def test_each_default_passes_its_own_check():
    defaults = {option.name: option.default for option in fields(options.Options)}
    assert options.clean(defaults, "The defaults") == defaults


@pytest.mark.parametrize("option", BAD_VALUES)
def test_a_bad_value_is_refused_in_every_place(handler, option):
    for value in BAD_VALUES[option]:

        @handler
        class Configured:
            given = {option: value}

            def config(self):
                return self.given

            def handle_item(self, state, item, index): ...

        with pytest.raises(DefinitionError, match=option):
            workflow("w", **{option: value})
        with pytest.raises(DefinitionError, match=option):
            fan_out(**{option: value})
        with pytest.raises(DefinitionError, match=rf"Configured\.config\(\).*{option}"):
            fan_out(Configured).dispatch()


@pytest.mark.parametrize(
    ("read", "complaint"),
    [(lambda: {"retries": 1}, "unknown option 'retries'"), (list, "must return a dict"), (lambda: 1 / 0, "ZeroDiv")],
)
def test_a_broken_config_is_refused(handler, read, complaint):
    @handler
    class Configured(FetchHTMLPage):
        config = staticmethod(read)

    with pytest.raises(DefinitionError, match=complaint):
        W.then(Configured).dispatch()


@pytest.mark.parametrize("option", [{"queue": "other"}, {"priority": 1}, {"rate_limit": "5/s"}, {"rate_key": "k"}])
def test_parallel_handlers_must_agree_unless_the_step_decides(db, handler, option):
    @handler
    class Different(FetchHTMLPage):
        def config(self):
            return option

    with pytest.raises(DefinitionError, match=f"must agree on {next(iter(option))}"):
        W.parallel([nothing, Different]).dispatch()
    assert finished(W.parallel([nothing, Different], **option).dispatch()).status == "completed"


def test_the_public_names():
    for name in ("DefinitionError", "SerializationError", "InvalidTransition"):
        assert issubclass(getattr(django_queuety, name), QueuetyError)
    for name in ("StepHandler", "ItemHandler", "Reducer", "FailureHandler"):
        assert getattr(django_queuety, name)._is_protocol
    assert [mode.value for mode in ForEachMode] == ["all", "first_success", "quorum"]

"""The four signals."""

import sys

import pytest
from django.db import transaction

from django_queuety import cancel_workflow, retry_workflow, signals
from django_queuety.models import Workflow
from django_queuety.testing import drain
from tests.app.models import Account
from tests.behaviour.common import fan_out, finished, run_items, scripted

pytestmark = pytest.mark.django_db


def test_each_signal_fires_once_with_its_arguments(signal_log, calls):
    run = finished(fan_out().for_each("items", scripted, name="second").dispatch({"items": ["ps", "ps"]}))
    errors = [run.error, finished(retry_workflow(run)).error]
    finished(retry_workflow(run))
    drain()
    assert list(signal_log.filter(workflow_id=run.pk).values_list("signal", "step", "error")) == [
        *[("workflow_failed", "", error) for error in errors],
        ("for_each_settled", "fan", ""),
        ("for_each_settled", "second", ""),
        ("workflow_completed", "", ""),
    ]


def test_a_cancel_is_delivered_later_and_not_at_all_after_a_rollback(signal_log):
    run = fan_out().dispatch({"items": ["s"]})
    with transaction.atomic():
        cancel_workflow(run.pk)
        transaction.set_rollback(True)
    cancel_workflow(run)
    assert not signal_log.exists()
    drain()
    assert list(signal_log.values_list("signal", "status")) == [("workflow_cancelled", "cancelled")]


def test_a_receiver_that_the_canceller_did_not_know_is_called(connect):
    seen = []
    run = cancel_workflow(fan_out().dispatch({"items": []}))
    connect(signals.workflow_cancelled, lambda workflow, **kwargs: seen.append(workflow))
    drain()
    assert seen == [run]


def test_a_receiver_gets_the_run_as_it_is_at_delivery(connect):
    seen = []

    def first(workflow, **kwargs):
        cancel_workflow(workflow.pk)

    async def second(sender, workflow, error, **kwargs):
        seen.append((sender, workflow.status, workflow.state["items"], "permanent 0" in error))

    connect(signals.workflow_failed, first)
    connect(signals.workflow_failed, second, sender=Workflow)
    connect(signals.workflow_failed, lambda **kwargs: seen.append("another sender's"), sender=Account)
    run_items(["p"])
    assert seen == [(Workflow, "cancelled", ["p"], True)]


@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        (lambda: 1 / 0, "ZeroDivision"),
        (sys.exit, "SystemExit"),
        (lambda: Account.objects.create(name=None), "Integrity"),
    ],
)
def test_a_receiver_that_raises_is_logged_and_harms_nothing(connect, caplog, fault, logged):
    seen = []

    def broken(workflow, **kwargs):
        seen.append("broken")
        workflow.status = workflow.state["out"] = "spoiled"
        fault()

    def sound(workflow, **kwargs):
        seen.append((workflow.status, workflow.state["out"]["succeeded"]))

    connect(signals.workflow_completed, broken)
    connect(signals.workflow_completed, sound)
    assert run_items(["s"]).status == "completed"
    assert seen == ["broken", ("completed", 1)]
    assert logged in caplog.text and "broken" in caplog.text


def test_receivers_that_share_a_name_are_each_called_once(connect):
    seen = []
    for number in range(2):
        connect(signals.for_each_settled, lambda step, number=number, **kwargs: seen.append((number, step.succeeded)))
    run_items(["s"])
    assert seen == [(0, 1), (1, 1)]

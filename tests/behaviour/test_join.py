"""Joins under real workers, where branches do end at the same instant."""

import asyncio
from collections import Counter

import pytest
from django.db import transaction

from django_queuety import PermanentError, current_job, workflow
from django_queuety.models import Job, Workflow
from tests.app.models import Account
from tests.behaviour.common import counts, echo, echo_async, fan_out, outputs
from tests.support import Probe, wait_until

MODES = {"all": None, "first_success": None, "quorum": 5}


def held(state, item, index):
    probe = Probe.current()
    probe.note("start", run=current_job.workflow_id)
    probe.block(f"run-{current_job.workflow_id}")
    if item == "fail":
        raise PermanentError
    return index


def held_write(state, item, index):
    Account.objects.create(name=index)
    return held(state, item, index)


def after(state):
    Probe.current().note("after", run=current_job.workflow_id)


def loses(state, item, index):
    probe = Probe.current()
    if index == 0:
        return len(probe.wait_for("start"))
    probe.note("start")
    wait_until(lambda: current_job.cancelled)
    probe.note("told")
    probe.block()
    return "late"


async def loses_async(state, item, index):
    probe = Probe.current()
    if index == 0:
        return len(await asyncio.to_thread(probe.wait_for, "start", 2))
    probe.note("start")
    try:
        await asyncio.sleep(3600)
    finally:
        probe.note("told")


@pytest.fixture
def workers(worker, probe, signal_log):
    for command in [worker("--threads", 12, ready=False) for _ in range(2)]:
        command.wait_ready()


def release_together(probe, flow, items):
    run = flow.dispatch({"items": items})
    probe.wait_for("start", len(items), run=run.pk)
    probe.open(f"run-{run.pk}")
    return run.wait(30)


def test_branches_that_end_together_join_once(workers, probe, signal_log):
    expected = Counter()
    for mode, quorum in MODES.items():
        run = release_together(probe, fan_out(held, mode=mode, quorum=quorum).then(after), [0] * 20)
        assert counts(run) == ("completed", {"all": 20, "first_success": 1, "quorum": 5}[mode], 0)
        assert run.state["out"]["winner"] in run.state["out"]["results"]
        assert probe.count("after", run=run.pk) == 1
        expected.update([(run.pk, "for_each_settled"), (run.pk, "workflow_completed")])
    run = release_together(probe, fan_out(held).then(after), ["fail"] * 5)
    expected[run.pk, "workflow_failed"] = 1
    wait_until(lambda: not Job.objects.filter(status__in=["pending", "running"]).exists())
    assert Counter(signal_log.values_list("workflow_id", "signal")) == expected


@pytest.mark.postgresql
def test_of_atomic_branches_that_end_together_only_the_winners_commit(workers, probe):
    run = release_together(probe, fan_out(held_write, mode="quorum", quorum=3, atomic=True), [0] * 10)
    assert counts(run) == ("completed", 3, 0)
    assert sorted(int(account.name) for account in Account.objects.all()) == outputs(run.state["out"])


def test_losers_are_told_and_not_waited_for(workers, probe):
    for told, branch in enumerate((loses, loses_async), 1):
        run = fan_out(branch, mode="first_success").dispatch({"items": [0, 1]}).wait(30)
        probe.wait_for("told", told)
        assert (counts(run), run.state["out"]["winner"]["index"]) == (("completed", 1, 0), 0)


def test_thousands_of_small_runs_all_end(worker):
    flows = [workflow("w").for_each("items", echo), workflow("w").for_each("items", echo_async, mode="first_success")]
    with transaction.atomic():
        for number in range(2000):
            flows[number % 2].dispatch({"items": range(2 + number % 3 % 2)})
    for command in [worker("--burst", ready=False) for _ in range(2)]:
        assert command.wait(90) == 0
    assert Counter(Workflow.objects.values_list("status", flat=True)) == {"completed": 2000}

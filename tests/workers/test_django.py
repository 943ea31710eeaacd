"""Django as projects configure it."""

import copy
import json
import threading

import psutil
import pytest
from django.db import connection, connections, transaction
from django.http import JsonResponse
from django.urls import path
from django.utils import timezone

from django_queuety import current_job, workflow
from django_queuety.models import Workflow
from tests.app.models import Account, Entry
from tests.support import Probe, wait_until
from tests.workers import acts
from tests.workers.project import Router, project, skew_clock
from tests.workers.scenes import (
    PATIENCE,
    QUICK,
    WORKER_TIMEOUT,
    another_run_completes,
    completed,
    fan_out,
    outputs,
    starts,
    step_of,
    wait_for_heartbeats,
)


def dispatching_view(request):
    run = fan_out(["ok"])
    if connection.vendor == "postgresql":  # On SQLite this request holds the lock that a worker needs.
        elsewhere = threading.Thread(target=lambda: (another_run_completes(), connections.close_all()))
        elsewhere.start()
        elsewhere.join()
    Probe.current().note("answering", run=run.pk)
    if "fail" in request.GET:
        acts.fail()
    return JsonResponse({"id": run.pk})


urlpatterns = [path("", dispatching_view)]


@pytest.mark.urls(__name__)
def test_a_request_that_dispatches_starts_nothing_before_its_commit(worker, probe, client, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    worker(database={"ATOMIC_REQUESTS": True})
    with pytest.raises(ValueError, match="no luck"):
        client.get("/?fail")
    assert not Workflow.objects.filter(pk=probe.events("answering")[0]["run"]).exists()
    completed(Workflow.objects.get(pk=client.get("/").json()["id"]))
    assert [event["event"] for event in probe.events()] == ["answering", "answering", "start", "end"]


def write_through_the_router(state, item, index):
    Entry.objects.create(account=Account.objects.create(), amount=current_job.attempt)
    acts.fail_once()
    return index


def count_results(state, for_each):
    return {"count": len(list(for_each["results"]))}


ROUTED = workflow("routed", backoff=[0]).for_each(
    "items", write_through_the_router, reducer_class=count_results, atomic=True, stream_results=True
)


def test_everything_uses_the_write_alias(worker, manage, signal_log, tmp_path):
    primary = {key: connection.settings_dict[key] for key in ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT")}
    empty = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "empty.sqlite3")}
    settings = {
        "DATABASES": {"default": empty, "replica": empty, "primary": primary},
        "DATABASE_ROUTERS": [f"{Router.__module__}.Router"],
    }
    script = f"from {__name__} import ROUTED; print(ROUTED.dispatch({{'items': [1, 2, 3]}}).wait(60).state['count'])"
    web = manage("shell", "--verbosity=0", "--command", script, settings=settings)
    command = worker(settings=settings)
    assert (web.wait(PATIENCE), web.log) == (0, "3\n")
    assert list(Entry.objects.values_list("amount", flat=True)) == [2, 2, 2]
    wait_until(signal_log.filter(signal="workflow_completed").exists)
    assert "no such table" not in command.log


def test_delays_hold_without_time_zones_and_with_a_skewed_clock(worker, probe):
    local = {"USE_TZ": False, "TIME_ZONE": "Asia/Kolkata"}
    skewed = worker(settings=project(at_start=[skew_clock], **local), queuety=QUICK)
    began = timezone.now()
    held = fan_out(["gate"])
    run = fan_out(["fail_once"], max_attempts=2, backoff=[1])
    completed(run)
    first, second = (event["time"] for event in probe.events("start", run=run.pk))
    assert 0.99 <= second - first < PATIENCE
    assert began.timestamp() - 1 <= step_of(run).jobs.get().finished_us / 1e6 <= timezone.now().timestamp() + 1

    other = worker(queuety=QUICK)
    wait_for_heartbeats(other, 2 * WORKER_TIMEOUT)
    probe.open()
    assert outputs(held) == [skewed.pid] and starts(probe, held) == {0: 1}


def logged_queries(state, item, index):
    if index % 10 == 0:
        acts.query()
    return len(connection.queries_log)


def test_memory_levels_off_with_debug_on(worker):
    command = worker(settings={"DEBUG": True})
    sizes = []
    for _ in range(5):
        results = completed(fan_out([0] * 10_000, logged_queries, stream_results=True))["results"]
        sizes.append(sum(process.memory_info().rss for process in [psutil.Process(command.pid), *command.children()]))
    assert max(entry["output"] for entry in results) <= 2
    assert sizes[-1] - sizes[1] < 10 * 2**20


def leave_a_mess(state, item, index):
    seen = [connection.in_atomic_block, timezone.get_current_timezone_name(), Account.objects.count()]
    timezone.activate("Asia/Tokyo")
    if index == 0:
        transaction.atomic().__enter__()
        Account.objects.create()
        acts.fail()
    return seen


def test_a_job_inherits_nothing_from_the_one_before(worker):
    worker("--threads", 1)
    assert outputs(fan_out([0, 1, 2], leave_a_mess, max_failures=1, fail_fast=False)) == [[False, "UTC", 0]] * 2


def write_to_the_state(state, item, index):
    item["own"] = True
    private = copy.deepcopy(state)
    private["nested"]["list"].append(index)
    with pytest.raises(TypeError, match=r"copy\.deepcopy"):
        state["nested"]["list"].append(index)
    return [isinstance(state, dict), json.dumps(state["nested"]), state["items"][index], private["nested"]["list"]]


def test_branches_share_a_state_that_none_can_change(worker):
    worker()
    run = workflow("shared").for_each("items", write_to_the_state, "out")
    assert outputs(run.dispatch({"items": [{}, {}], "nested": {"list": []}})) == [
        [True, '{"list": []}', {}, [index]] for index in (0, 1)
    ]

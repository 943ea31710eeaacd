"""The workflows that a storm dispatches, and what each must have come to."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.db.models import F

from django_queuety import PermanentError, RetryAfter, current_job, workflow
from django_queuety.models import Job
from tests.app.models import Account, Entry

ACCOUNTS = 20
CONCURRENCY = 2
STARTS_A_SECOND = 20
LAPS = 3
MESSY = ("messy", "messy_async")  # Their branches write an entry of 0, at least once.


def write_key(run_id, step, index):
    return f"{run_id}:{step}:{index}"


def write(item=0):
    """What every atomic handler does. Nothing in it would refuse a repeat."""
    account = item % ACCOUNTS + 1
    key = write_key(current_job.workflow_id, current_job.step, current_job.index)
    Entry.objects.create(account_id=account, amount=1, key=key)
    Account.objects.filter(pk=account).update(balance=F("balance") + 1)


def double(state, item, index):
    if item % 7 == 0:
        time.sleep(0.1)  # So that a fault at any moment finds jobs in hand.
    return item * 2


async def double_later(state, item, index):
    await asyncio.sleep(item % 5 * 0.05)
    return item * 2


def double_in_the_end(state, item, index):
    if index == 0 and (wait := state["dispatched"] + 0.5 - time.time()) > 0:
        raise RetryAfter(wait)
    if current_job.attempt <= item % 3:
        raise ValueError("not yet")
    return item * 2


def double_once_mended(state, item, index):
    if index == 1 and not Account.objects.filter(pk=mended(current_job.workflow_id)).exists():
        raise PermanentError("broken")
    return double(state, item, index)


def mended(run_id):
    """The id of the account whose existence mends a broken run."""
    return ACCOUNTS + run_id


def double_batch(state, batch, index):
    if index == 1:
        raise PermanentError("tolerated")
    return batch * 2


async def double_or_lose(state, item, index):
    if index == 0:
        raise PermanentError("a loser")
    return await double_later(state, item, index)


async def double_or_hang(state, item, index):
    await asyncio.sleep(0 if index else 3600)
    return item * 2


def credit(state, item, index):
    output = double(state, item, index)
    write(item)
    return output


def check_clean():
    """Fail for good if another job's mess is on the connection."""
    question = "SHOW search_path" if connection.vendor == "postgresql" else "PRAGMA query_only"
    with connection.cursor() as cursor:
        cursor.execute(question)
        [answer] = cursor.fetchone()
    if answer in ("nowhere", 1) or hasattr(connection, "mess") or not connection.get_autocommit():
        raise PermanentError("It inherited a mess.")


def make_a_mess(item):
    """On a first attempt, two items in three write in a transaction that they leave open."""
    connection.mess = item
    if current_job.attempt == 1 and item % 3:
        if item % 3 == 1:
            transaction.set_autocommit(False)
        else:
            transaction.atomic().__enter__()
        write(item)  # The audit finds it if it is ever committed.
        return
    key = write_key(current_job.workflow_id, current_job.step, current_job.index)
    Entry.objects.create(account_id=1, amount=0, key=key)
    with connection.cursor() as cursor:
        cursor.execute("SET search_path = nowhere" if connection.vendor == "postgresql" else "PRAGMA query_only = ON")


def double_messily(state, item, index):
    check_clean()
    make_a_mess(item)
    return item * 2


async def double_messily_later(state, item, index):
    await sync_to_async(double_messily)(state, item, index)
    await asyncio.sleep(0.01)
    return item * 2


def spawn(state, item, index):
    write(item)
    child.dispatch({"items": [item, index], "parent": write_key(current_job.workflow_id, current_job.step, index)})
    return item * 2


def note_times(state, item, index):
    start = time.time()
    time.sleep(0.03)
    return [start, time.time()]


async def name_the_claim(state, item, index):
    """After a loss it lasts until the frozen worker is back, so that a late result finds the branch running."""
    job = await Job.objects.aget(step__workflow=current_job.workflow_id, step__name="fan", index=index)
    await asyncio.sleep(5 if job.interruptions or job.abandonments else 2.5)
    return job.token


def left(state):
    return {"left": state.get("left", 0) + 1}


async def right(state):
    return {"right": state.get("right", 0) + 1}


def lap(state):
    write()
    laps = state.get("laps", 0) + 1
    return {"laps": laps, "_next_step": "both" if laps < LAPS else None}


def count_results(state, for_each):
    return {"reduced": [*state.get("reduced", []), len(for_each["results"])]}


def join(state):
    return {"joins": state.get("joins", 0) + 1}


def clean_up(state, error):
    write()


def fan_out(name, handler, **options):
    flow = workflow(name, backoff=[0.05], max_attempts=5)
    return flow.for_each("items", handler, "found", name="fan", **options).then(join)


def doubled(succeeded=None, failed=()):
    """Checks an aggregate. `succeeded` is a race's number of winners; `failed` are the branches that must fail."""

    def check(state):
        found, items = state["found"], state["items"]
        results = [(entry["index"], entry["item"], entry["output"]) for entry in found["results"]]
        indexes = [index for index, _, _ in results]
        if succeeded is None:
            assert indexes == [index for index in range(len(items)) if index not in failed]
            assert [entry["index"] for entry in found["failures"]] == list(failed)
        else:
            assert indexes == sorted(set(indexes)) and len(indexes) == succeeded
        assert results == [(index, items[index], items[index] * 2) for index in indexes]
        assert (found["succeeded"], found["total"], found["settled"]) == (len(results), len(items), True)
        assert found["winner"]["index"] in indexes
        assert state.get("reduced", [len(results)]) == [len(results)]

    return check


def check_batches(state):
    items = state["items"]
    doubled(failed=[1])(state | {"items": [items[n : n + 2] for n in range(0, len(items), 2)]})


def check_deadline(state):
    failures = {entry["index"]: entry["error_type"] for entry in state["found"]["failures"]}
    assert 0 in failures and set(failures.values()) == {"DeadlineExceeded"}
    if len(failures) < len(state["items"]):
        doubled(failed=sorted(failures))(state)


def check_items(state):
    assert [entry["item"] for entry in state["found"]["results"]] == state["items"]


def check_laps(state):
    assert (state["left"], state["right"], state["laps"]) == (LAPS, LAPS, LAPS)


@dataclass(frozen=True)
class Kind:
    flow: object
    weight: float  # How often it is dispatched.
    widths: tuple[int, int]
    check: Callable[[dict], None]
    steps: tuple[str, ...] = ("fan", "join")  # With a reducer, its step's name comes twice.


def kind(name, handler, weight, widths, check, **options):
    steps = ("fan", "fan", "join") if "reducer_class" in options else ("fan", "join")
    return name, Kind(fan_out(name, handler, **options), weight, widths, check, steps)


child = fan_out("child", double)
looping = workflow("looping").parallel([left, right], name="both").then(lap, atomic=True).then(join)
broken = fan_out("broken", double_once_mended).on_failure(clean_up, atomic=True)

KINDS = dict(
    [
        kind("plain", double, 35, (2, 3), doubled()),
        kind("reduced", double_later, 15, (1, 8), doubled(), reducer_class=count_results),
        kind("wide", double_later, 0.1, (600, 1200), doubled(), reducer_class=count_results, stream_results=True),
        kind("flaky", double_in_the_end, 6, (2, 4), doubled()),
        kind("tolerant", double_batch, 4, (5, 9), check_batches, batch_size=2, max_failures=1, fail_fast=False),
        kind("first", double_or_lose, 6, (2, 5), doubled(1), mode="first_success"),
        kind("quorum", double_or_lose, 6, (4, 6), doubled(3), mode="quorum", quorum=3),
        kind("late", double_or_hang, 1, (2, 4), check_deadline, deadline=1, max_failures="100%"),
        kind("credit", credit, 6, (2, 5), doubled(), atomic=True),
        kind("credit_first", credit, 3, (2, 4), doubled(1), atomic=True, mode="first_success"),
        kind("credit_quorum", credit, 3, (3, 5), doubled(2), atomic=True, mode="quorum", quorum=2),
        kind("messy", double_messily, 3, (2, 4), doubled()),
        kind("messy_async", double_messily_later, 3, (2, 4), doubled()),
        kind("fenced", name_the_claim, 8, (1, 3), check_items),
        kind("spawning", spawn, 1, (1, 2), doubled(), atomic=True),
        kind("limited", note_times, 3, (6, 10), check_items, concurrency=CONCURRENCY),
        kind("paced", note_times, 0.1, (40, 60), check_items, rate_limit=f"{STARTS_A_SECOND}/s", rate_key="api"),
        ("looping", Kind(looping, 3, (0, 0), check_laps, ("both", "lap") * LAPS + ("join",))),
        ("broken", Kind(broken, 5, (2, 6), doubled())),
        ("child", Kind(child, 0, (2, 2), doubled())),
    ]
)

"""A handler meets the same surroundings under a worker and under `drain()`, in either kind of test case."""

import asyncio
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import pytest
from asgiref.sync import sync_to_async
from django.db import DatabaseError, connection, connections

from django_queuety.testing import drain
from tests.app.models import Account
from tests.workers import messes
from tests.workers.scenes import PATIENCE, fan_out


@pytest.fixture
def finish(request):
    """`finish(items, handler)` gives each branch's output, or else its error."""
    if request.param == "worker":
        request.getfixturevalue("worker")("--threads", 1)

    def run_to_the_end(items, handler, **options):
        run = fan_out(items, handler, fail_fast=False, **options)
        if request.param != "worker":
            drain()
        out = run.wait(PATIENCE).state["out"]
        found = {entry["index"]: entry["output"] for entry in out["results"]}
        found |= {entry["index"]: f"{entry['error_type']}: {entry['error_message']}" for entry in out["failures"]}
        return [found[index] for index in range(len(items))]

    return run_to_the_end


pytestmark = pytest.mark.parametrize(
    "finish",
    [
        pytest.param("TestCase", marks=pytest.mark.django_db),
        pytest.param("TransactionTestCase", marks=pytest.mark.django_db(transaction=True)),
        pytest.param("worker", marks=[pytest.mark.django_db(transaction=True), pytest.mark.slow]),
    ],
    indirect=True,
)


def ask(sql):
    return messes.sql("default", sql)[0][0]


def session():
    return ask("SELECT pg_backend_pid()") if connection.vendor == "postgresql" else id(connection.connection)


def look_from_a_fork(number):
    seen = [ask(f"SELECT {number}"), connection.tenant, session()]
    connections.close_all()
    return seen


def use_a_pool(state, item, index):
    ask("SELECT 1")
    connection.tenant = "acme"
    parents = session()
    if item == "close":
        connections.close_all()
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        seen = list(pool.map(look_from_a_fork, range(4), timeout=PATIENCE))
    return [[number, tenant, forks != parents] for number, tenant, forks in seen] + [ask("SELECT 1")]


async def use_a_pool_async(state, item, index):
    return await sync_to_async(use_a_pool)(state, item, index)


def test_a_fork_opens_its_own_connection(finish):
    expected = [[number, "acme", True] for number in range(4)] + [1]
    assert finish(["keep", "close"], use_a_pool) == [expected] * 2
    assert finish(["keep"], use_a_pool_async) == [expected]
    assert finish(["keep"], use_a_pool, atomic=True) == [expected]


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


def meddle(state, item, index):
    Account.objects.create(name=item)
    if item == "driver's rollback":
        connection.connection.rollback()
    elif item.startswith("close"):
        connection.close()
        if item == "close and query":
            ask("SELECT 1")
    elif item == "frozen":
        raise Frozen(7)
    elif item == "caught":
        with suppress(DatabaseError):
            ask("SELECT 1 / 0")
    else:
        messes.sql("default", item)


def test_an_atomic_job_that_spoils_its_transaction_is_told_how(finish):
    causes = dict.fromkeys(["ROLLBACK", "COMMIT", "driver's rollback"], "committed or rolled back the transaction")
    causes |= dict.fromkeys(["close", "close and query"], "closed its database connection") | {"frozen": "Frozen: 7"}
    if connection.vendor == "postgresql":
        causes |= {"caught": "Catch a database error", "SET TRANSACTION READ ONLY": "made its transaction read-only"}
    *errors, last = finish([*causes, "SELECT 1"], meddle, atomic=True)
    assert [error for cause, error in zip(causes.values(), errors, strict=True) if cause not in str(error)] == []
    assert last is None
    assert set(Account.objects.values_list("name", flat=True)) - {"COMMIT"} == {"SELECT 1"}


def look_then_set(state, item, index):
    seen = ask("SELECT concat(current_setting('app.tenant', true), current_setting('app.other', true))")
    seen += ask("SHOW work_mem")
    with connection.cursor() as cursor:
        if item == "function":
            cursor.execute("SELECT become_tenant('acme')")
        elif item == "callproc":
            cursor.callproc("set_config", ["app.other", "acme", False])
        elif item == "copy":
            with cursor.copy("COPY (SELECT set_config('app.other', 'acme', false)) TO STDOUT") as copy:
                list(copy)
        elif item:
            connection.connection.execute("SET work_mem = 99")
    if item == "close":
        connection.close()
    return seen


async def look_then_set_async(state, item, index):
    return await sync_to_async(look_then_set)(state, item, index)


@pytest.mark.postgresql
def test_no_way_of_setting_something_reaches_the_next_job(finish):
    messes.sql("default", messes.BECOME_TENANT)
    try:
        items = ["function", "callproc", "copy", "driver", "close", None]
        for handler in (look_then_set, look_then_set_async):
            assert finish(items, handler) == [ask("SHOW work_mem")] * len(items)
    finally:
        messes.sql("default", "DROP FUNCTION become_tenant")


async def exit_in_a_task(state, item, index):
    async def leave():
        sys.exit(3)

    if item == "task":
        await asyncio.gather(leave())
    elif item == "thread":
        await sync_to_async(sys.exit)(3)
    return await Account.objects.acount()


def test_an_exit_in_a_handlers_task_fails_only_its_job(finish):
    assert finish([None, "task", "thread", None], exit_in_a_task) == [0, "SystemExit: 3", "SystemExit: 3", 0]

"""Every job starts as a new Django request would, and a success means that its writes are there."""

import asyncio
import decimal
import multiprocessing
import os
import threading
from collections import Counter

import pytest
import sentry_sdk
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection, connections, transaction
from django.utils import translation

from django_queuety import signals
from django_queuety.models import Attempt
from tests.app.models import Account
from tests.support import Probe, wait_until
from tests.workers import acts, clean_project, messes
from tests.workers.pgbouncer import pgbouncer
from tests.workers.project import project
from tests.workers.scenes import PATIENCE, completed, fan_out, outputs

ALIASES = ("default", "other")
ONE_AT_A_TIME = ("--threads", 1, "--async-slots", 1)


def installed(app, base=None):
    base = base or {"INSTALLED_APPS": settings.INSTALLED_APPS}
    return base | {"INSTALLED_APPS": [*base["INSTALLED_APPS"], f"{clean_project.__name__}.{app.__name__}"]}


def two_aliases(**changes):
    """Settings with a second alias for the test's database."""
    keys = ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT")
    default = {key: connection.settings_dict[key] for key in keys} | changes
    return {"DATABASES": dict.fromkeys(ALIASES, default)}


def names():
    return Counter(Account.objects.values_list("name", flat=True))


def errors(run):
    return [f"{entry['error_type']}: {entry['error_message']}" for entry in run.wait(PATIENCE).state["out"]["failures"]]


@pytest.fixture(autouse=True)
def _database(transactional_db):
    Account.objects.create(name="first")


@pytest.fixture
def function():
    """Without one like it in the database, a job that only reads and writes rows is followed by no reset."""
    if connection.vendor == "postgresql":
        messes.sql("default", messes.BECOME_TENANT)
    yield
    if connection.vendor == "postgresql":
        messes.sql("default", "DROP FUNCTION become_tenant")


def look_then_mess(state, item, index):
    alias, mess = item
    seen = messes.look(alias)
    if mess:
        messes.make(mess, alias)
    return seen


async def look_then_mess_async(state, item, index):
    return await sync_to_async(look_then_mess)(state, item, index)


def look_then_mess_in_a_loop(state, item, index):
    return asyncio.run(look_then_mess_async(state, item, index))


def test_no_job_inherits_anything_but_what_the_project_sets_up(worker, function):
    options = {"init_command": "PRAGMA foreign_keys = ON"}
    if connection.vendor == "postgresql":
        options = {"options": "-c statement_timeout=44s", "assume_role": connection.settings_dict["USER"]}
    worker(*ONE_AT_A_TIME, settings=installed(clean_project.SetUpConnections) | two_aliases(OPTIONS=options))
    for alias in ALIASES:
        items = [[alias, mess] for mess in (*messes.lasting(connection.vendor), None)]
        for handler in (look_then_mess, look_then_mess_async, look_then_mess_in_a_loop):
            first, *later = outputs(fan_out(items, handler))
            assert "4321" in first and "'shop'" in first and ("scratch" in first) == (alias == "other")
            assert {mess: seen for (_, mess), seen in zip(items, later, strict=False) if seen != first} == {}
    assert not Attempt.objects.exists()


def write_or_mess(state, item, index):
    alias, mess, raises = item
    if mess is None:
        messes.write(alias, "kept")
    else:
        messes.make(mess, alias)
    if raises:
        acts.fail()


async def write_or_mess_async(state, item, index):
    await sync_to_async(write_or_mess)(state, item, index)


async def write_or_mess_in_a_thread(state, item, index):
    await asyncio.to_thread(write_or_mess, state, item, index)


def write_or_mess_in_a_loop(state, item, index):
    asyncio.run(write_or_mess_async(state, item, index))


def test_an_open_transaction_fails_its_own_job_and_no_other(worker):
    worker("--threads", 1, settings=two_aliases())
    cases = [[alias, mess, raises] for alias in ALIASES for mess in messes.TRANSACTIONS for raises in (False, True)]
    items = [item for case in cases for item in (case, [case[0], None, False])]
    handlers = (write_or_mess, write_or_mess_async, write_or_mess_in_a_thread, write_or_mess_in_a_loop)
    for handler in handlers:
        found = errors(fan_out(items, handler, fail_fast=False))
        assert len(found) == len(cases)
        for (alias, _, raises), error in zip(cases, found, strict=True):
            assert ("no luck" if raises else f"transaction still open on database {alias!r}") in error
    assert names() == {"first": 1, "kept": len(cases) * len(handlers)}


def commit_by_hand(state, item, index):
    transaction.set_autocommit(False)
    messes.write("default", "kept")
    transaction.commit()


def only_read(state, item, index):
    return Account.objects.filter(name="first").count()


def test_a_transaction_that_is_committed_by_hand_succeeds(worker):
    worker("--threads", 1, database={"AUTOCOMMIT": False})
    completed(fan_out([0, 1], commit_by_hand))
    assert outputs(fan_out([0, 1], only_read)) == [1, 1]
    completed(fan_out([["default", None, False]] * 2, write_or_mess, atomic=True))
    assert "still open" in errors(fan_out([["default", None, False]], write_or_mess))[0]
    assert names() == {"first": 1, "kept": 4}


def meddle(state, item, index):
    messes.write("default")
    if item == "raw rollback":
        messes.sql("default", "ROLLBACK")
    elif item == "driver's rollback":
        connection.connection.rollback()
    elif item == "other alias":
        messes.sql("other", "BEGIN")
    else:
        messes.open_block("default")


def test_an_atomic_job_that_meddles_with_its_transaction_fails(worker):
    worker("--threads", 1, settings=two_aliases())
    items = ["raw rollback", "driver's rollback", "other alias", "inner block"]
    found = errors(fan_out(items, meddle, atomic=True, fail_fast=False))
    causes = ["rolled back the transaction"] * 2 + ["open on database 'other'", "open on database 'default'"]
    assert [cause in error for cause, error in zip(causes, found, strict=True)] == [True] * 4, found
    completed(fan_out([["default", None, False]], write_or_mess, atomic=True))
    assert names() == {"first": 1, "kept": 1}


def write_then_mess(state, item, index):
    messes.write("default", "kept")
    messes.make(item, "default")


@pytest.mark.postgresql
def test_an_atomic_job_commits_whatever_was_set_in_it_or_before_it(worker, function):
    worker("--threads", 1)
    completed(fan_out(["search path", "role", "user", "function"], write_then_mess, atomic=True))
    for mess in ("discard all", "deallocate all"):
        completed(fan_out([mess], write_then_mess))
        completed(fan_out(["timeout"], write_then_mess, atomic=True))
    assert names()["kept"] == 8 and not Attempt.objects.exists()


def tenant():
    found = [getattr(connection, "tenant", None)]
    if connection.vendor == "postgresql":
        asked = "SELECT current_setting('app.tenant', true), current_setting('search_path'), current_user"
        found += messes.sql("default", asked)[0]
    return found


def become(name, index):
    connection.tenant = name
    if connection.vendor == "postgresql":
        ways = ["SET app.tenant = %s", "SELECT set_config('app.tenant', %s, false)", "SELECT become_tenant(%s)"]
        messes.sql("default", ways[index % 3], [name])
        with transaction.atomic():
            messes.sql("default", f"SET search_path = {name}, public")
        if index % 2:
            messes.sql("default", "SET ROLE pg_read_all_data")


async def keep_a_tenant(state, item, index):
    await Account.objects.acount()
    await sync_to_async(become)(item, index)
    Probe.current().note("set")
    await Probe.current().ablock()
    await Account.objects.acount()
    return [await sync_to_async(tenant)(), await sync_to_async(acts.query)()]


def test_two_hundred_async_jobs_overlap_on_two_connections_and_share_nothing(worker, probe, function):
    command = worker("--async-slots", 200)
    run = fan_out([f"t{n}" for n in range(200)], keep_a_tenant)
    probe.wait_for("set", 200)
    probe.open()
    found = outputs(run)
    for n, (seen, _) in enumerate(found):
        user = "pg_read_all_data" if n % 2 else connection.settings_dict["USER"]
        assert seen == [f"t{n}", *([f"t{n}", f"t{n}, public", user] if connection.vendor == "postgresql" else [])]
    assert len({backend for _, backend in found}) <= 2 and "beyond its ceiling" not in command.log


async def hold_across_an_await(state, item, index):
    await sync_to_async(messes.sql)("default", "CREATE TEMP TABLE mine (n integer)")
    await sync_to_async(messes.sql)("default", f"INSERT INTO mine VALUES ({index})")
    block = transaction.atomic()
    await sync_to_async(block.__enter__)()
    await Account.objects.acreate(name=item)
    await asyncio.sleep(0.02)
    await sync_to_async(transaction.set_rollback)(item == "undone")
    await sync_to_async(block.__exit__)(None, None, None)
    return (await sync_to_async(messes.sql)("default", "SELECT sum(n) FROM mine"))[0][0]


async def walk(state, item, index):
    count = 0
    async for _ in Account.objects.aiterator(chunk_size=2):
        count += 1
        await asyncio.sleep(0)
    return count


def test_async_jobs_keep_their_transactions_tables_and_cursors_across_awaits(worker):
    command = worker()
    assert outputs(fan_out(["kept", "undone"] * 10, hold_across_an_await)) == list(range(20))
    assert names() == {"first": 1, "kept": 10}
    assert outputs(fan_out([0] * 10, walk)) == [11] * 10
    assert "beyond its ceiling" not in command.log


async def hold_until_told(state, item, index):
    await sync_to_async(messes.make)(item, "default")
    Probe.current().note("holding")
    await Probe.current().ablock()
    return await sync_to_async(messes.look)("default")


def test_an_async_job_that_keeps_the_only_connection_starves_nobody(worker, probe):
    command = worker("--threads", 1)
    [clean] = outputs(fan_out([["default", None]], look_then_mess_async))
    holder = fan_out(["lock" if connection.vendor == "postgresql" else "pragma"], hold_until_told)
    probe.wait_for("holding")
    assert outputs(fan_out([["default", None]] * 3, look_then_mess_async)) == [clean] * 3
    assert f"Async jobs of {__name__}.hold_until_told hold every connection" in command.log
    probe.open()
    assert outputs(holder) != [clean]


async def hold_for_ever(state, item, index):
    await sync_to_async(messes.open_block)("default")
    await Probe.current().ablock("never")


def test_an_async_job_that_times_out_in_a_transaction_gives_its_connection_back(worker):
    command = worker("--threads", 1)
    assert errors(fan_out([0], hold_for_ever, timeout=0.5))[0].startswith("JobTimeout")
    completed(fan_out([["default", None, False]], write_or_mess_async))
    assert names() == {"first": 1, "kept": 1} and "beyond its ceiling" not in command.log


@pytest.mark.postgresql
def test_a_connection_that_was_opened_read_only_is_replaced(worker):
    worker("--threads", 1)
    alter = f'ALTER DATABASE "{connection.settings_dict["NAME"]}" %s default_transaction_read_only'
    item = [["default", None, False]]
    messes.sql("default", alter % "SET" + " = on")
    try:
        for handler in (write_or_mess, write_or_mess_async):
            assert "read-only transaction" in errors(fan_out(item, handler))[0]
    finally:
        messes.sql("default", alter % "RESET")
    for handler in (write_or_mess, write_or_mess_async):
        completed(fan_out(item, handler))


@pytest.mark.postgresql
def test_connections_are_kept_and_a_job_without_queries_leaves_them_alone(worker, function):
    worker("--threads", 1)
    [backend] = set(outputs(fan_out(["query"] * 5)))
    last_active = f"SELECT query_start FROM pg_stat_activity WHERE pid = {backend}"
    before = messes.sql("default", last_active)
    completed(fan_out(["ok"] * 5))
    assert messes.sql("default", last_active) == before
    completed(fan_out(["search path", "role", "lock", "function"], write_then_mess))
    assert messes.sql("default", "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == [(0,)]
    assert outputs(fan_out(["query"])) == [backend]


@pytest.mark.postgresql
def test_behind_a_pooler_a_job_that_sets_something_loses_its_connection(worker, postgres_server):
    with pgbouncer(postgres_server) as port:
        command = worker(*ONE_AT_A_TIME, database={"PORT": port})
        for handler in (look_then_mess, look_then_mess_async):
            found = outputs(fan_out([["default", "time zone"], ["default", None]], handler))
            assert not any("Tokyo" in seen for seen in found)
        command.stop()


@pytest.mark.postgresql
def test_a_dirty_connection_never_goes_back_into_a_sqlalchemy_pool(worker):
    worker(*ONE_AT_A_TIME, database={"ENGINE": "dj_db_conn_pool.backends.postgresql"})
    items = [["default", mess] for mess in ("search path", "temporary table", "listen", "close", None)]
    for handler in (look_then_mess, look_then_mess_async):
        assert len(set(outputs(fan_out(items, handler)))) == 1


def look_then_write(state, item, index):
    seen = messes.sql("default", "SHOW work_mem")[0][0]
    messes.write("default")
    return seen


@pytest.mark.postgresql
@pytest.mark.parametrize(
    ("make", "drop"),
    [
        (
            "CREATE FUNCTION hidden() RETURNS trigger LANGUAGE plpgsql"
            " AS $$ BEGIN SET work_mem = 99; RETURN NEW; END $$;"
            "CREATE TRIGGER hidden BEFORE INSERT ON app_account FOR EACH ROW EXECUTE FUNCTION hidden()",
            "DROP FUNCTION hidden CASCADE",
        ),
        (
            "ALTER TABLE app_account ADD hidden text DEFAULT set_config('work_mem', '99', false)",
            "ALTER TABLE app_account DROP hidden",
        ),
    ],
    ids=["trigger", "default"],
)
def test_what_a_plain_write_sets_behind_the_scenes_is_reset(worker, make, drop):
    messes.sql("default", make)
    try:
        worker("--threads", 1)
        assert "99kB" not in outputs(fan_out([0] * 4, look_then_write))
    finally:
        messes.sql("default", f"{drop}; RESET work_mem")


@pytest.mark.postgresql
def test_a_job_that_only_reads_and_writes_rows_costs_no_reset(worker):
    worker("--threads", 1)
    [backend] = outputs(fan_out(["query"]))
    last_query = f"SELECT query FROM pg_stat_activity WHERE pid = {backend}"
    assert "RESET ALL" in messes.sql("default", last_query)[0][0]
    completed(fan_out([["default", None, False]] * 3, write_or_mess))
    assert "RESET ALL" not in messes.sql("default", last_query)[0][0]


def use_another_file(state, item, index):
    if item:
        connection.settings_dict["NAME"] = item
        connection.close()
    return messes.sql("default", "SELECT file FROM pragma_database_list")[0][0]


@pytest.mark.sqlite
def test_a_job_that_points_its_connection_elsewhere_does_so_for_itself(worker, tmp_path):
    worker("--threads", 1)
    ours, other = connection.settings_dict["NAME"], str(tmp_path / "other.sqlite3")
    assert outputs(fan_out([None, other, None], use_another_file)) == [ours, other, ours]


def _send_backend(pipe):
    pipe.send(acts.query())


def query_in_a_fork(state, item, index):
    connections.close_all()
    ours, theirs = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork").Process(target=_send_backend, args=(theirs,))
    fork.start()
    fork.join()
    return [ours.recv(), acts.query()]


@pytest.mark.postgresql
def test_a_fork_does_not_borrow_its_parents_connection(worker):
    worker("--threads", 1)
    [backend] = outputs(fan_out(["query"]))
    [[forks, own]] = outputs(fan_out([0], query_in_a_fork))
    assert forks != backend == own


def use_the_context(state, item, index):
    seen = [
        clean_project.plain.get(),
        list(clean_project.trail.get()),
        list(clean_project.local.trail),
        translation.get_language(),
        decimal.getcontext().prec,
    ]
    sentry_sdk.capture_exception(ValueError(index))
    clean_project.plain.set("a job")
    clean_project.trail.get().append("a job")
    clean_project.local.trail.append("a job")
    translation.activate("fr")
    decimal.getcontext().prec = 3
    sentry_sdk.set_user({"id": index})
    sentry_sdk.set_tag("region", "south")
    return seen


async def use_the_context_async(state, item, index):
    return use_the_context(state, item, index)


FROM_START_UP = ["start-up", ["start-up"], ["start-up"], "en-us", 28]


def test_jobs_start_from_the_context_as_start_up_left_it(worker, probe):
    worker("--threads", 1, settings=installed(clean_project.SetUpContext))
    for handler in (use_the_context, use_the_context_async):
        assert outputs(fan_out([0] * 3, handler)) == [FROM_START_UP] * 3
    assert [(event["user"], event["tags"]) for event in probe.events("sentry")] == [(None, {"region": "north"})] * 6


def test_drain_starts_from_the_same_context(manage):
    script = (
        f"from {__name__} import *; from django_queuety.testing import drain; clean_project.plain.set('the test')\n"
        "clean_project.trail.get().append('the test')\n"
        "runs = [fan_out([0, 1], handler) for handler in (use_the_context, use_the_context_async)]; drain()\n"
        "assert [outputs(run) for run in runs] == [[FROM_START_UP] * 2] * 2, list(map(outputs, runs))"
    )
    command = manage("shell", "--command", script, settings=installed(clean_project.SetUpContext))
    assert command.wait() == 0, command.log


_on_this_thread = threading.local()


def leave_a_loop(state, item, index):
    seen = [getattr(_on_this_thread, "loop", None), Account.objects.count()]
    if item == "playwright":
        from playwright.sync_api import sync_playwright

        _on_this_thread.loop = item
        sync_playwright().start()
        acts.fail()
    if item == "closed":
        with pytest.raises(RuntimeError, match="no current event loop"):
            asyncio.get_event_loop()
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        loop.close()
    return seen


async def leave_a_loop_async(state, item, index):
    return await sync_to_async(leave_a_loop)(state, item, index)


def test_a_thread_with_a_loop_left_running_is_replaced(worker):
    worker(*ONE_AT_A_TIME)
    for handler, atomic in [(leave_a_loop, False), (leave_a_loop, True), (leave_a_loop_async, False)]:
        run = fan_out(["playwright", "closed", "closed"], handler, atomic=atomic, fail_fast=False)
        assert errors(run) == ["ValueError: no luck"]
        assert [entry["output"] for entry in run.state["out"]["results"]] == [[None, 1]] * 2


def messy_receiver(**kwargs):
    seen = [messes.look("default"), translation.get_language()]
    translation.activate("fr")
    messes.make("temporary table", "default")
    messes.sql("default", "BEGIN")
    Probe.current().note("received", seen=repr(seen))


# Receivers of one name share a job.
if os.environ.get("QUEUETY_TEST_TWINS"):
    TWINS = [lambda **kwargs: messy_receiver(**kwargs) for _ in range(3)]
    for twin in TWINS:
        signals.workflow_completed.connect(twin)


def test_each_receiver_has_a_clean_start_of_its_own(worker, probe):
    command = worker(settings=project(messy_receiver), env={"QUEUETY_TEST_TWINS": "1"})
    for _ in range(2):
        completed(fan_out(["ok"]))
    assert len({event["seen"] for event in probe.wait_for("received", 8)}) == 1
    wait_until(lambda: command.log.count("transaction still open on database 'default'") >= 8)

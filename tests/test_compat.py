"""Each private name of Django and asgiref still means what `compat` takes it to mean."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest
from asgiref.local import Local
from asgiref.sync import sync_to_async
from django.db import DatabaseError, connections, transaction
from django.dispatch import Signal

from django_queuety import compat
from django_queuety.start_context import StartContext


@pytest.fixture
def wrapper(transactional_db):
    return connections["default"]


@pytest.fixture
def another(wrapper):
    another = connections.create_connection("default")
    yield another
    another.connection = None


def test_live_receivers():
    signal = Signal()

    async def later(**kwargs): ...
    def now(**kwargs): ...
    def elsewhere(**kwargs): ...

    signal.connect(later)
    signal.connect(now, sender=int)
    signal.connect(elsewhere, sender=str)
    assert compat.live_receivers(signal, int) == [now, later]


def test_commit_callbacks(wrapper):
    with transaction.atomic():
        transaction.on_commit(pytest.fail)
        assert compat.commit_callbacks(wrapper) == compat.take_commit_callbacks(wrapper) == [pytest.fail]
        assert compat.commit_callbacks(wrapper) == []


def test_savepoints(wrapper):
    with transaction.atomic():
        assert compat.savepoints(wrapper) == []
        with transaction.atomic(), transaction.atomic(savepoint=False):
            assert [bool(name) for name in compat.savepoints(wrapper)] == [True, False]


def test_the_transaction_state_is_all_that_a_block_changes(wrapper):
    with transaction.atomic():
        pass
    before = {name: repr(value) for name, value in vars(wrapper).items()}
    with transaction.atomic(), transaction.atomic():
        changed = {name for name, value in vars(wrapper).items() if repr(value) != before.get(name)}
    assert changed - {"autocommit", "connection", "run_commit_hooks_on_set_autocommit_on"} <= compat.TRANSACTION_STATE
    assert vars(wrapper).keys() >= compat.TRANSACTION_STATE | compat.WRAPPERS_OWN


def test_a_wrapper_works_on_a_borrowed_connection(wrapper, another):
    wrapper.ensure_connection()
    closed = []
    compat.override(
        another, connect=lambda: compat.attach(another, wrapper.connection), disconnect=lambda: closed.append(True)
    )
    another.needs_rollback = True
    with another.cursor() as cursor:
        cursor.execute("SELECT 1")
    assert another.connection is wrapper.connection
    another.close()
    assert closed == [True] and wrapper.is_usable()
    compat.end_override(another)
    another.ensure_connection()
    assert another.connection is not wrapper.connection
    another.close()


def test_move_to_this_thread(another):
    thread = threading.Thread(target=compat.move_to_this_thread, args=(another,))
    thread.start()
    thread.join()
    with pytest.raises(DatabaseError, match="same thread"):
        another.validate_thread_sharing()


def test_cached_values(another):
    assert "timezone_name" not in compat.cached_values(another)
    assert another.timezone_name == compat.cached_values(another)["timezone_name"]


def test_wrapper_storage(wrapper):
    storage = compat.wrapper_storage()
    assert storage.default is wrapper
    compat.set_wrapper_storage(type("Storage", (), {"default": "another"}))
    try:
        assert connections["default"] == "another"
    finally:
        compat.set_wrapper_storage(storage)


def test_a_local_can_be_copied_to_another_thread():
    local, context = Local(), Context()
    context.run(setattr, local, "trail", ["start"])
    with ThreadPoolExecutor(1) as elsewhere:
        copied = elsewhere.submit(lambda: StartContext(context).new().run(getattr, local, "trail")).result()
    assert copied == ["start"] and copied is not context.run(getattr, local, "trail")


def test_thread_sensitive_setting():
    with ThreadPoolExecutor(1, "chosen") as executor:
        variable, value = compat.thread_sensitive_setting(executor)
        context = Context()
        context.run(variable.set, value)
        assert context.run(asyncio.run, sync_to_async(threading.current_thread)()).name.startswith("chosen")


def test_latest_commit_callbacks(wrapper):
    with transaction.atomic():
        for callback in (int, str, list):
            transaction.on_commit(callback)
        assert compat.latest_commit_callbacks(wrapper, 2) == [str, list]


def test_a_plain_connection_passes_by_its_backends_methods(wrapper):
    stock, made = type(wrapper), []

    def refuse(self, *arguments):
        raise AssertionError("The backend's method was called.")

    def connect(params):
        made.append(wrapper.get_new_connection(params))
        return made[-1]

    pooling = type(
        "Pooling", (stock,), dict.fromkeys(("get_new_connection", "close", "_close", "_set_autocommit"), refuse)
    )
    plain = pooling(wrapper.settings_dict, wrapper.alias)
    compat.use_plain_connection(plain, stock, connect)
    plain.ensure_connection()
    assert made == [plain.connection] and plain.get_autocommit()
    plain.close()
    with pytest.raises(wrapper.Database.Error, match="closed"):
        made.pop().execute("SELECT 1")

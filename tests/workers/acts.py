"""Branch handlers whose item names what they do. Each notes its start and its end with the probe."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.db.models import F

from django_queuety import PermanentError, current_job
from tests.app.models import Account, Entry
from tests.support import Probe, wait_until
from tests.support.probe import GATE_PATIENCE


def note(event, **data):
    job = current_job
    Probe.current().note(event, run=job.workflow_id, index=job.index, attempt=job.attempt, worker=os.getppid(), **data)


def branch(state, item, index):
    """`item` is the names of acts, parted by spaces. The last one's value is the output."""
    note("start", item=item)
    outputs = [globals()[name]() for name in item.split()]
    note("end", item=item)
    return outputs[-1]


async def async_branch(state, item, index):
    """As `branch`, with the acts whose names start with `async_`."""
    note("start", item=item)
    try:
        outputs = [await globals()[f"async_{name}"]() for name in item.split()]
    except asyncio.CancelledError:
        note("cancelled", item=item)
        raise
    note("end", item=item)
    return outputs[-1]


def echo(state, item, index):
    return item


def ok():
    return os.getppid()


def mark():
    return "an output that a proxy can spot"


def gate():
    Probe.current().block("go")
    return ok()


def own_gate():
    Probe.current().block(current_job.index)
    return ok()


def worker_gate():
    Probe.current().block(os.getppid())
    return ok()


def hang():
    Probe.current().block("never")


def hang_once():
    if current_job.attempt == 1:
        hang()


def watch():
    wait_until(lambda: current_job.cancelled, GATE_PATIENCE)
    note("cancelled")


def nap():
    time.sleep(0.15)


def spin():
    while not Probe.current().is_open("go"):
        sum(range(100_000))


def freeze(seconds=GATE_PATIENCE):
    """Sleep without letting go of the GIL."""
    note("frozen")
    ctypes.PyDLL(None).sleep(seconds)


def freeze_a_while():
    freeze(8)


def fail():
    raise ValueError("no luck")


def fail_once():
    if current_job.attempt == 1:
        fail()


def fail_unless_fixed():
    if not Probe.current().is_open("fixed"):
        fail()


def give_up():
    raise PermanentError("hopeless")


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def hard_exit():
    os._exit(3)


def soft_exit():
    sys.exit(3)


_subprocesses = []


def spawn():
    for apart in (False, True):
        _subprocesses.append(subprocess.Popen(["sleep", str(GATE_PATIENCE)], start_new_session=apart))
        note("spawned", subprocess=_subprocesses[-1].pid)


_hoard = []


def swell():
    _hoard.append(b"x" * 300 * 2**20)


def query():
    """The server's id for this connection, where there is a server."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()" if connection.vendor == "postgresql" else "SELECT 0")
        return cursor.fetchone()[0]


def credit():
    account = Account.objects.first()
    Entry.objects.create(account=account, amount=current_job.index, key=current_job.idempotency_key)
    note("written")


def add_to_balance():
    Account.objects.update(balance=F("balance") + 1)


def note_locked():
    note("locked")


def hold_write():
    with transaction.atomic():
        credit()
        own_gate()


async def async_ok():
    return ok()


async def async_gate():
    await Probe.current().ablock("go")
    return ok()


async def async_own_gate():
    await Probe.current().ablock(current_job.index)
    return ok()


async def async_hang():
    await Probe.current().ablock("never")


async def async_nap():
    await asyncio.sleep(0.15)


async def async_resist():
    while True:
        try:
            await async_hang()
        except asyncio.CancelledError:
            note("resisted")


async def async_block_loop():
    hang()


async def async_block_until_gate():
    note("blocking")
    return gate()


async def async_hang_in_thread():
    await asyncio.to_thread(hang)


async def async_spawn():
    spawn()


async def async_query():
    await Account.objects.acount()
    return await sync_to_async(query)()


async def async_query_in_thread():
    return await asyncio.to_thread(query)

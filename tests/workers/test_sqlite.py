"""SQLite with the settings that `startproject` writes."""

import pytest
from django.db import transaction

from tests.app.models import Account, Entry
from tests.support import Probe
from tests.workers.scenes import (
    QUICK,
    another_run_completes,
    attempts_spent,
    completed,
    fan_out,
    several,
    starts,
    step_of,
)

pytestmark = pytest.mark.sqlite


def test_views_that_read_and_then_write_share_the_file_with_workers(worker):
    account = Account.objects.create()
    several(worker, 2, "--threads", 2)
    runs = [fan_out(["ok"] * 3000), fan_out(["credit"] * 100), fan_out(["credit"] * 100, atomic=True)]
    for _ in range(40):
        with transaction.atomic():
            balance = Account.objects.get().balance
            runs.append(fan_out(["ok"]))
            Account.objects.update(balance=balance + 1)
    for run in runs:
        completed(run)
    account.refresh_from_db()
    assert (account.balance, Entry.objects.count()) == (40, 200)


def test_a_long_write_delays_bookkeeping_and_repeats_nothing(worker, probe):
    Account.objects.create()
    several(worker, 2, "--threads", 2, queuety=QUICK)
    others = fan_out(["gate", "gate", "gate credit"])
    probe.wait_for("start", 3)
    holder = fan_out(["hold_write"])
    probe.wait_for("written")
    probe.open()
    probe.wait_for("end", 2)
    assert step_of(others).succeeded == 0
    with pytest.raises(TimeoutError):
        others.wait(6)  # Past several worker timeouts, and past the 5 s for which Django waits for a lock.
    probe.open(0)
    for run in (holder, others):
        completed(run)
        assert set(starts(probe, run).values()) == {1} and not attempts_spent(run)
    assert Entry.objects.count() == 2


def walk(state, item, index):
    for position, account in enumerate(Account.objects.iterator(chunk_size=2)):
        if position == 1:
            Probe.current().note("walking")
            Probe.current().block()
        if item == "save":
            account.balance += 1
            account.save()


async def walk_async(state, item, index):
    async for _ in Account.objects.aiterator(chunk_size=2):
        if not Probe.current().is_open():
            Probe.current().note("walking")
            await Probe.current().ablock()


def test_a_handler_that_walks_an_iterator_slowly_locks_nobody_out(worker, probe):
    Account.objects.bulk_create(Account() for _ in range(10))
    worker()
    runs = [fan_out(["read", "save"], walk), fan_out(["read"], walk_async)]
    probe.wait_for("walking", 3)
    another_run_completes()
    assert Account.objects.count() == 10
    probe.open()
    for run in runs:
        completed(run)
    assert set(Account.objects.values_list("balance", flat=True)) == {1}

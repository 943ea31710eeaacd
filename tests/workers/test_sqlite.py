"""SQLite with the settings that `startproject` writes."""

import pytest
from django.db import transaction

from tests.app.models import Account, Entry
from tests.workers.scenes import QUICK, attempts_spent, completed, fan_out, several, starts, step_of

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

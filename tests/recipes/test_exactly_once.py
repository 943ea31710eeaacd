from collections import Counter

from tests.support.waiting import PATIENCE

PAGE = "docs/recipes/exactly-once.md"
ACCOUNTS = 2000

# Holds two branches, once each, where they have written and not yet committed.
TRAP = """
from tests.support import Probe


def credit(state, account_ids, index):
    count, probe = untrapped(state, account_ids, index), Probe.current()
    if index in (3, 15) and probe.is_open(index) and not probe.count("written", index=index):
        probe.note("written", index=index)
        probe.block()
    return count


def untrapped("""


def test_each_account_is_credited_once_while_workers_are_killed(project, install, probe):
    source = project[0] / "ledger/workflows.py"
    source.write_text(source.read_text().replace("def credit(", TRAP))
    recipe = install(QUEUETY={"WORKER_TIMEOUT": 1})
    accounts, credits = recipe.models.Account.objects, recipe.models.Credit.objects
    accounts.bulk_create(accounts.model() for _ in range(ACCOUNTS))
    run = recipe.workflows.start_campaign("spring", 5)

    for index in (3, 15):
        probe.open(index)
        victim = recipe.worker("--threads", 1, ready=False)
        probe.wait_for("written", index=index)
        victim.kill()
    recipe.worker(ready=False)

    assert (run.wait(PATIENCE).error, run.state["credited"]) == ("", ACCOUNTS)
    assert Counter(accounts.values_list("cents", flat=True)) == {5: ACCOUNTS}
    assert sorted(credits.values_list("account_id", flat=True)) == sorted(accounts.values_list("pk", flat=True))
    assert recipe.workflows.start_campaign("spring", 5) == run

"""A handler that calls `os.fork()`, and whose fork comes back out of it."""

import os
import sys

from tests.app.models import Account
from tests.workers.scenes import attempts_spent, fan_out, outputs

ENDINGS = {"return": 0, "exit": 0, "exit 7": 7, "exit with text": 1, "raise": 1}


def fork(state, item, index):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if item == "raise":
        raise ValueError("raised in the fork")
    if item != "return":
        sys.exit({"exit": None, "exit 7": 7, "exit with text": "said by the fork"}[item])
    return "the fork's own value"


def write_and_fork(state, item, index):
    Account.objects.create()
    return fork(state, item, index)


async def fork_async(state, item, index):
    return fork(state, item, index)


def test_a_fork_ends_where_its_handler_does(worker):
    command = worker("--threads", 1)
    for handler, atomic in [(write_and_fork, False), (write_and_fork, True), (fork_async, False)]:
        run = fan_out(list(ENDINGS), handler, atomic=atomic)
        assert outputs(run) == list(ENDINGS.values()) and not attempts_spent(run)
    assert Account.objects.count() == 2 * len(ENDINGS)
    assert command.log.count("ValueError: raised in the fork") == command.log.count("said by the fork") == 3

"""Nothing that a handler does to its process ends the worker, or costs another job an attempt."""

import gc
import os
import signal
import sys
from contextlib import suppress

from django_queuety import current_job
from django_queuety.engine.messages import End, LeaseKey, Outcome
from django_queuety.worker.channel import Channel
from django_queuety.worker.protocol import Results
from django_queuety.worker.slots import Slots
from tests.support.commands import ROOT
from tests.workers import acts
from tests.workers.scenes import another_run_completes, attempts_spent, completed, failures, fan_out, outputs


def the(kind):
    [found] = [one for one in gc.get_objects() if type(one) is kind]
    return found


def channel():
    gc.unfreeze()
    return the(Channel)


def write_garbage():
    os.write(channel().socket.fileno(), b"a line that was meant for a file\n")
    acts.hang()


def write_one_byte():
    os.write(channel().socket.fileno(), b"\xff")


def close_every_descriptor():
    os.closerange(3, 1024)
    acts.hang()


def signal_own_group():
    os.killpg(0, signal.SIGUSR1)
    acts.hang()


def send_stop_signals():
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        os.kill(os.getpid(), number)
        os.killpg(0, number)


def report_an_unknown_lease():
    channel().send(Results({LeaseKey(10**9, 1): [tuple(Outcome(0, End.SUCCEEDED, "1", 1, 2))]}))


def use_the_channel_and_slots_in_a_fork():
    inherited, slots = channel(), the(Slots)
    if (pid := os.fork()) == 0:
        for slot in slots.all:
            slot.free()
        with suppress(OSError):
            inherited.socket.send(b"from the fork")
        sys.exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    assert [job.index for job in slots.taken()] == [current_job.index]


def close_stdout():
    sys.stdout.close()


def close_stderr_by_number():
    os.close(2)


def speak():
    print("out", flush=True)
    print("error", file=sys.stderr, flush=True)


def leave_the_folder():
    os.chdir("/")


def mischief(state, item, index):
    globals()[item]()
    return {"pid": os.getpid(), "folder": os.getcwd()}


def test_what_ruins_a_process_fails_only_its_own_job(worker, probe):
    command = worker("--processes", 2)
    neighbour = fan_out(["nap"] * 40, concurrency=2)
    probe.wait_for("start", 2)
    items = ["write_garbage", "write_one_byte", "close_every_descriptor", "signal_own_group"]
    run = fan_out(items, mischief, fail_fast=False)
    assert failures(run) == dict.fromkeys(range(4), "WorkerLost")
    assert "writing to the worker's own socket" in run.state["out"]["failures"][0]["error_message"]
    completed(neighbour)
    assert attempts_spent(neighbour) == {}
    assert command.stop() == 0


def test_what_a_process_can_survive_costs_nothing(worker):
    command = worker()
    items = ["send_stop_signals", "report_an_unknown_lease", "use_the_channel_and_slots_in_a_fork", "speak"]
    assert len({output["pid"] for output in outputs(fan_out(items, mischief, concurrency=1))}) == 1
    assert "WARNING" not in command.log and "Stopping" not in command.log


def test_a_process_whose_output_was_closed_is_replaced_by_a_sound_one(worker):
    command = worker()
    items = ["leave_the_folder", "close_stdout", "speak", "close_stderr_by_number", "speak"]
    folders = [output["folder"] for output in outputs(fan_out(items, mischief, concurrency=1))]
    assert folders == ["/", "/", *[str(ROOT)] * 3]
    assert command.log.count("a handler closed its standard output or error") == 2
    another_run_completes()

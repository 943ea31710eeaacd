"""What a handler raises decides its own job, and can do nothing more."""

import asyncio
import threading

import pytest

from django_queuety import PermanentError, RetryAfter
from django_queuety.models import Attempt
from django_queuety.testing import drain
from tests.behaviour.common import fan_out
from tests.support import Probe


def explode(*arguments):
    raise SystemExit("from inside the exception")


class Text(str):
    __len__ = __format__ = __reduce__ = __reduce_ex__ = encode = replace = explode

    def __str__(self):
        return self


class Number(float):
    __reduce__ = __reduce_ex__ = __mul__ = explode


class Secretive(type):
    __name__ = __mro__ = __module__ = property(explode)


def odd(name, base=Exception, metaclass=type, **attributes):
    return metaclass(name, (base,), attributes)


def retry_after(seconds):
    error = odd("Throttled", RetryAfter)(1)
    error.seconds = seconds
    return error


def nested(error, depth):
    for _ in range(depth):
        error = ExceptionGroup("deep", [error])
    return error


# Each is raised on a job's first call alone. Beside it is the attempt that it leaves, if any.
HOSTILE = {
    "seconds as text": (lambda: retry_after("0"), None),
    "seconds of a float subclass": (lambda: retry_after(Number(0)), None),
    "no seconds": (lambda: odd("Throttled", RetryAfter, __init__=lambda self: None)(), None),
    "seconds that are no time": (lambda: retry_after(threading.Lock()), "Throttled"),
    "seconds that are nan": (lambda: retry_after(float("nan")), "Throttled"),
    "seconds that raise": (lambda: odd("Odd", RetryAfter, __init__=lambda s: None, seconds=property(explode))(), "Odd"),
    "__class__ is str": (lambda: odd("Odd", __class__=str)(), "Odd"),
    "__str__ raises": (lambda: odd("Odd", __str__=explode)(), "Odd"),
    "__str__ gives a subclass": (lambda: odd("Odd", __str__=lambda self: Text("\0\udc80"))(), "Odd"),
    "a name of a subclass": (lambda: odd(Text("Odd"))(), "Odd"),
    "__class__ lies": (lambda: odd("Odd", __class__=RetryAfter)(), "Odd"),
    "__notes__ raises": (lambda: odd("Odd", __notes__=property(explode))(), "Odd"),
    "__notes__ holds anything": (lambda: odd("Odd", __notes__=[Text("x"), threading.Lock()])(), "Odd"),
    "__cause__ raises": (lambda: odd("Odd", __cause__=property(explode))(), "Odd"),
    "a metaclass": (lambda: odd("Odd", metaclass=Secretive)(), "Odd"),
    "unpicklable": (lambda: ValueError(threading.Lock()), "ValueError"),
    "a BaseException": (lambda: odd("Odd", BaseException)(), "Odd"),
    "a group that hides": (lambda: odd("G", ExceptionGroup, exceptions=property(explode))("", [OSError()]), "OSError"),
    "a deep group": (lambda: nested(OSError(), 3000), "OSError"),
}


def hostile(state, item, index):
    probe = Probe.current()
    if not probe.count("raised", item=item, kind=state["kind"]):
        probe.note("raised", item=item, kind=state["kind"])
        make, _ = HOSTILE[item]
        raise make()


async def hostile_async(state, item, index):
    hostile(state, item, index)


@pytest.fixture(params=["drain", "worker"])
def run_all(request, probe, worker):
    def run():
        if request.param == "drain":
            drain()
        else:
            command = worker("--burst", ready=False)
            assert command.wait() == 0
            assert "Logging error" not in command.log

    return run


def test_no_exception_does_more_than_fail_its_attempt(run_all):
    runs = [
        fan_out(branch, backoff=[0], retry_on=BaseException).dispatch({"items": list(HOSTILE), "kind": branch.__name__})
        for branch in (hostile, hostile_async)
    ]
    run_all()
    for run in runs:
        run.refresh_from_db()
        assert (run.status, run.error) == ("completed", "")
        attempts = {attempt.job.item: attempt for attempt in Attempt.objects.filter(step__workflow=run)}
        expected = {item: error_type for item, (_, error_type) in HOSTILE.items() if error_type}
        assert {item: attempt.error_type for item, attempt in attempts.items()} == expected
        assert "seconds cannot be used: RetryAfter's delay must be" in attempts["seconds that are nan"].error_message


ERRORS = {"c": ConnectionError, "k": KeyError, "p": PermanentError, "w": lambda text: RetryAfter(0)}


async def fail(letter):
    raise ERRORS[letter](f"from {letter}")


async def fail_together(letters):
    """A list stands for an inner group."""
    async with asyncio.TaskGroup() as group:
        for letter in letters:
            group.create_task(fail(letter) if isinstance(letter, str) else fail_together(letter))


async def grouped(state, item, index):
    probe = Probe.current()
    probe.note("call", index=index)
    if probe.count("call", index=index) <= 3:
        await fail_together(item)


def test_the_members_of_a_group_decide_and_are_shown(run_all):
    cases = [
        (["c"], ["ConnectionError"] * 2),
        ([[["c"]]], ["ConnectionError"] * 2),
        (["p"], ["PermanentError"]),
        (["k"], ["KeyError"]),
        (["w", "w"], []),
        ([["w"]], []),
        (["w", "c"], ["ConnectionError"] * 2),
        (["c", "p"], ["PermanentError"]),
    ]
    flow = fan_out(grouped, retry_on=ConnectionError, max_attempts=2, backoff=[0], fail_fast=False)
    run = flow.dispatch({"items": [letters for letters, _ in cases]})
    run_all()
    jobs = list(run.steps.get().jobs.all())
    assert [[attempt.error_type for attempt in job.attempts.all()] for job in jobs] == [types for _, types in cases]
    assert [job.index for job in jobs if job.status == "succeeded"] == [4, 5]
    assert jobs[1].error_message == "from c"
    last = jobs[-1].attempts.get()
    assert last.error_message == "from p (raised with ConnectionError: from c)"
    assert last.place.startswith(__name__) and last.place.endswith(" in fail")
    assert "ExceptionGroup" in last.traceback and "ConnectionError: from c" in last.traceback


def test_retry_on_may_name_the_group_itself(db, probe):
    run = fan_out(grouped, retry_on=ExceptionGroup, fail_fast=False).dispatch({"items": [["k"], ["p"]]})
    drain()
    assert [job.attempts.count() for job in run.steps.get().jobs.all()] == [3, 1]

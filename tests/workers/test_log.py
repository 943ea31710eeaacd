"""What a worker writes to its log."""

import asyncio
import email
import email.policy
import logging

import django
import pytest
from django.db import transaction

from django_queuety import PermanentError
from django_queuety.runner import failure_log
from django_queuety.runner.failures import log_exception
from django_queuety.testing import drain
from tests.workers import acts, reporters
from tests.workers.scenes import completed, failures, fan_out

FORGERY = "x\n2030-01-01 00:00:00,000 INFO Worker stopped.\r\x1b[2J\u2028\x00\udc80"


def refuse(state, item, index):
    raise PermanentError(item)


def refuse_on_commit(state, item, index):
    transaction.on_commit(lambda: refuse(state, item, index))


def divide(state, item, index):
    return 1 / item


async def divide_async(state, item, index):
    return 1 / item


async def sleep(state, item, index):
    await asyncio.sleep(3600)


def logging_to(**handlers):
    return {"version": 1, "handlers": handlers, "loggers": {"django_queuety": {"handlers": list(handlers)}}}


@pytest.mark.parametrize("runner", ["drain", "worker"])
def test_the_first_failure_and_the_first_final_one_have_their_exception(worker, probe, monkeypatch, runner):
    for branch in (divide, divide_async):
        fan_out([0] * 20, branch, max_attempts=3, fail_fast=False)
    if runner == "worker":
        config = logging_to(reporter={"()": f"{reporters.__name__}.Reporter"})
        assert worker("--burst", ready=False, settings={"LOGGING": config}).wait() == 0
        assert sum("58 more attempts of step fan" in event["line"] for event in probe.events("logged")) == 2
    else:
        failure_log.forget()
        monkeypatch.setattr(failure_log.logger, "handlers", [reporters.Reporter()])
        drain()
    lines = [event for event in probe.events("logged") if ", branch " in event["line"]]
    assert sorted((event["function"], event["level"], event["error"]) for event in lines) == [
        (function, level, "ZeroDivisionError")
        for function in ("divide", "divide_async")
        for level in ("ERROR", "WARNING")
    ]


def test_a_final_failure_is_mailed_to_the_admins_with_its_traceback(worker):
    fan_out([0] * 20, divide, max_attempts=2, fail_fast=False)
    fan_out([0], sleep, max_attempts=2, timeout=0.05)
    settings = {
        "LOGGING": logging_to(mail={"class": "django.utils.log.AdminEmailHandler", "level": "ERROR"}),
        "ADMINS": [["Admin", "admin@example.com"]] if django.VERSION < (6, 0) else ["admin@example.com"],
        "EMAIL_BACKEND": "django.core.mail.backends.console.EmailBackend",
    }
    command = worker("--burst", ready=False, settings=settings)
    assert command.wait() == 0
    mails = [
        email.message_from_string(text, policy=email.policy.default) for text in command.log.split("-" * 79 + "\n")
    ]
    bodies = [mail.get_content() for mail in mails if "failed for good" in mail.get("Subject", "")]
    assert len(bodies) == 2
    assert any("Exception Type: ZeroDivisionError" in body and "return 1 / item" in body for body in bodies)
    assert any("JobTimeout" in body for body in bodies)


def test_a_logging_handler_that_raises_loses_neither_the_job_nor_the_line(worker):
    run = fan_out([0], divide)
    config = logging_to(
        broken={"()": f"{reporters.__name__}.BrokenReporter"}, console={"class": "logging.StreamHandler"}
    )
    command = worker("--burst", ready=False, settings={"LOGGING": config})
    assert command.wait() == 0
    assert failures(run) == {0: "ZeroDivisionError"}
    assert command.log.count("Traceback") == 1


def test_there_is_a_line_for_each_run_and_each_cause_and_none_for_a_branch(worker):
    command = worker()
    good = fan_out(list(range(1000)), acts.echo)
    bad = fan_out(list(range(1000)), refuse, fail_fast=False)
    completed(good)
    assert len(failures(bad)) == 1000
    assert command.stop() == 0
    assert f"Run {good.pk} (scene) completed." in command.log
    assert f"Run {bad.pk} (scene) failed." in command.log
    assert "999 more attempts of step fan ended in PermanentError" in command.log
    assert command.log.count("Traceback") == 1
    assert len(command.log.splitlines()) < 20


def test_users_text_cannot_forge_a_line_or_drive_the_terminal(worker):
    command = worker()
    assert failures(fan_out([FORGERY], refuse)) == {0: "PermanentError"}
    completed(fan_out([FORGERY], refuse_on_commit, atomic=True))
    assert command.stop() == 0
    lines = command.log.split("\n")
    assert "\\x1b[2J" in command.log and all(line.isprintable() for line in lines)
    assert not [line for line in lines if line.startswith("2030")]


def test_any_exception_can_be_logged_with_its_text_escaped(caplog):
    try:
        refuse({}, FORGERY, 0)
    except PermanentError as error:
        log_exception(error, "Receiver %s raised, for run %d.", FORGERY, 7)
    [record] = caplog.records
    assert (record.levelname, type(record.exc_info[1])) == ("ERROR", PermanentError)
    line, *trace = logging.Formatter().format(record).split("\n")
    assert line.isprintable() and line.endswith("for run 7.")
    assert trace and all(text.isprintable() and text.startswith("    ") for text in trace)


def test_verbosity_zero_keeps_only_warnings(worker):
    completed_run, failed_run = fan_out(["ok"]), fan_out(["fail"])
    command = worker("--burst", "--verbosity", 0, ready=False)
    assert command.wait() == 0
    assert f"Run {failed_run.pk} " in command.log
    assert f"Run {completed_run.pk} " not in command.log and " INFO " not in command.log


def test_the_projects_logging_settings_take_over(worker, tmp_path):
    handler = {"class": "logging.FileHandler", "filename": str(tmp_path / "own.log")}
    config = {"version": 1, "handlers": {"file": handler}, "loggers": {"django_queuety": {"handlers": ["file"]}}}
    command = worker("--burst", ready=False, settings={"LOGGING": config})
    assert command.wait() == 0
    assert "Worker ready" in (tmp_path / "own.log").read_text()
    assert command.log == ""

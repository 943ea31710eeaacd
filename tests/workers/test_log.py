"""What a worker writes to its log."""

from django.db import transaction

from django_queuety import PermanentError
from tests.workers import acts
from tests.workers.scenes import completed, failures, fan_out

FORGERY = "x\n2030-01-01 00:00:00,000 INFO Worker stopped.\r\x1b[2J\u2028\x00\udc80"


def refuse(state, item, index):
    raise PermanentError(item)


def refuse_on_commit(state, item, index):
    transaction.on_commit(lambda: refuse(state, item, index))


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


def test_verbosity_zero_keeps_only_warnings(worker):
    completed_run, failed_run = fan_out(["ok"]), fan_out(["fail"])
    command = worker("--burst", "--verbosity", 0, ready=False)
    assert command.wait() == 0
    assert f"Run {failed_run.pk} " in command.log
    assert f"Run {completed_run.pk} " not in command.log and " INFO " not in command.log


def test_the_projects_logging_settings_take_over(worker, tmp_path):
    handler = {"class": "logging.FileHandler", "filename": str(tmp_path / "own.log")}
    logging = {"version": 1, "handlers": {"file": handler}, "loggers": {"django_queuety": {"handlers": ["file"]}}}
    command = worker("--burst", ready=False, settings={"LOGGING": logging})
    assert command.wait() == 0
    assert "Worker ready" in (tmp_path / "own.log").read_text()
    assert command.log == ""

import sqlite3

import psycopg
import pytest
from django.core.checks import run_checks

from django_queuety import checks
from tests.support.commands import ROOT


def problems():
    """No test here asks for the database, so pytest-django fails any check that connects."""
    found = [problem for problem in run_checks(tags=["admin", checks.TAG]) if "queuety" in problem.id]
    manual = (ROOT / "docs" / "commands.md").read_text()
    assert all(problem.hint and problem.id in manual for problem in found)
    return {problem.id.removeprefix("django_queuety."): problem.msg for problem in found}


def test_a_correct_project_has_no_problem(settings):
    settings.QUEUETY = {"WORKER_TIMEOUT": 10}
    assert problems() == {}


def test_the_buttons_app_is_needed_only_with_the_admin(settings):
    settings.INSTALLED_APPS = [app for app in settings.INSTALLED_APPS if app != "admin_extra_buttons"]
    assert list(problems()) == ["E001"]
    settings.INSTALLED_APPS = ["django_queuety"]
    assert checks.check_admin() == []


def test_the_setting_must_be_a_dict(settings):
    settings.QUEUETY = [("MAX_ITEMS", 5)]
    assert problems() == {"E002": "QUEUETY must be a dict, not list."}


def test_every_wrong_key_and_value_is_named(settings):
    settings.QUEUETY = {"worker_timeot": 5, "MAX_ITEMS": "many", "IMPORT_GRACE": 0}
    found = problems()
    assert list(found) == ["E003", "E004"]
    assert "Did you mean 'WORKER_TIMEOUT'" in found["E003"] and "QUEUETY['MAX_ITEMS']" in found["E004"]


def test_an_unsupported_database_stops_the_command(manage):
    command = manage("queuety", "list", database={"ENGINE": "django.db.backends.dummy"})
    assert command.wait() == 1
    assert "django_queuety.E005" in command.log and "Traceback" not in command.log


@pytest.mark.sqlite
@pytest.mark.parametrize(("version", "expected"), [("3.34.1", ["E006"]), ("3.35.0", []), ("3.100.0", [])])
def test_an_old_sqlite_is_refused(monkeypatch, version, expected):
    monkeypatch.setattr(sqlite3, "sqlite_version", version)
    assert list(problems()) == expected


@pytest.mark.postgresql
@pytest.mark.parametrize(
    ("version", "expected"),
    [("2.9.10 (dt dec pq3 ext lo64)", ["E007"]), ("3.2.9", ["E007"]), ("3.2.10", []), ("3.4.0.dev1", [])],
)
def test_an_old_driver_is_refused(monkeypatch, version, expected):
    monkeypatch.setattr(psycopg, "__version__", version)
    assert list(problems()) == expected

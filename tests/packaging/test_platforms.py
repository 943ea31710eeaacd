"""Pythons and platforms that lack something."""

import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.packaging.running import succeed
from tests.support.commands import ROOT, environment


@pytest.mark.parametrize(
    ("implementation", "platform", "machine", "has_wheel"),
    [
        ("cpython", "linux", "x86_64", True),
        ("cpython", "linux", "aarch64", True),
        ("cpython", "linux", "ppc64le", True),
        ("cpython", "darwin", "arm64", True),
        ("cpython", "darwin", "x86_64", True),
        ("cpython", "win32", "AMD64", True),
        ("cpython", "win32", "ARM64", False),
        ("cpython", "linux", "armv7l", False),
        ("cpython", "linux", "s390x", False),
        ("cpython", "freebsd14", "amd64", False),
        ("pypy", "linux", "x86_64", False),
    ],
)
def test_the_binary_driver_is_required_only_where_it_has_a_wheel(implementation, platform, machine, has_wheel):
    place = {"implementation_name": implementation, "sys_platform": platform, "platform_machine": machine}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    drivers = [one for one in map(Requirement, project["dependencies"]) if one.name == "psycopg"]
    extras = [one.extras for one in drivers if not one.marker or one.marker.evaluate(place)]
    assert extras == ([set(), {"binary"}] if has_wheel else [set()])


@pytest.mark.postgresql
def test_a_python_without_sqlite3_runs_the_app_on_postgresql(probe, worker, tmp_path):
    # A Python that was built without SQLite has the package sqlite3, but not the extension that it imports.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['_sqlite3'] = None\n")
    without = {"PYTHONPATH": str(tmp_path)}
    script = """
import importlib, pkgutil, sys, django_queuety
from django.core.management import call_command
from tests.workers.scenes import fan_out
call_command("check")
for module in pkgutil.walk_packages(django_queuety.__path__, "django_queuety."):
    importlib.import_module(module.name)
assert sys.modules["_sqlite3"] is None
print(fan_out(["query"]).wait(60).status)
"""
    worker(env=without)
    said = succeed(sys.executable, "manage.py", "shell", "-c", script, cwd=ROOT, env=environment(env=without))
    assert said.split()[-1] == "completed"

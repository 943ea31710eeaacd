"""docs/tutorial.md, followed as a new user would: from the wheel, in a new project outside the checkout."""

import json
import os
import re
import shlex
import subprocess
from contextlib import contextmanager
from uuid import uuid4

import dj_database_url
import pytest
from django.conf import settings

from tests.packaging.running import succeed
from tests.support.commands import READY
from tests.support.docs import blocks, extract
from tests.support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.timeout(300)  # The first test installs Django.

TUTORIAL = "docs/tutorial.md"

PRESS_RETRY = r"""
import re
from django.contrib.auth.models import User
from django.contrib.staticfiles import finders
from django.test import Client

client = Client(headers={"host": "localhost"})
client.force_login(User.objects.get())

def follow(page, pattern):
    url = re.search(pattern, page, re.DOTALL)[1]
    response = client.get(url, follow=True)
    assert response.status_code == 200, (url, response.status_code)
    return response.text

runs = follow(client.get("/admin/").text, r'href="([^"]+)"[^>]*>Workflow runs<')
page = follow(runs, r'href="([^"]+/workflow/2/[^"]*)"')
assert "line 1 is empty" in page and "Retry workflow" in page
assets = re.findall(r'"/static/([^"?]+)', page)
assert any("queuety" in asset for asset in assets) and all(map(finders.find, assets)), assets
assert client.post(re.search(r'"(/admin/[^"]+/retry[^"]*)"', page)[1]).status_code == 302
"""


class Project:
    def __init__(self, python, folder, database):
        self.python, self.folder = python, folder
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("DJANGO_", "PYTHON"))}
        self._options = {"cwd": folder, "env": inherited | {"PYTHONUNBUFFERED": "1"}}
        self.type("django-admin startproject")
        self.type("python manage.py startapp")
        for generated in ("apps.py", "tests.py"):  # The tutorial replaces these, and adds to the settings.
            (folder / "words" / generated).unlink()
        extract(TUTORIAL, folder)
        if database:
            self.write("mysite/settings.py", f"DATABASES['default'] = {database!r}\n", append=True)

    def write(self, name, text, append=False):
        with (self.folder / name).open("a" if append else "w") as file:
            file.write(text)

    def _command(self, start):
        [line] = [
            line for block in blocks(TUTORIAL, "console") for line in block.splitlines() if line.startswith(start)
        ]
        program, *arguments = shlex.split(line)
        return [self.python.with_name(program), *arguments]

    def type(self, start, *more):
        """Run the tutorial's one command that starts so."""
        return succeed(*self._command(start), *more, **self._options)

    def manage(self, *arguments):
        return succeed(self.python, "manage.py", *arguments, **self._options)

    def shell(self, code):
        return self.manage("shell", "--verbosity", 0, "--command", code)

    @contextmanager
    def worker(self):
        log = self.folder / "worker.log"
        command = self._command("python manage.py queuety_worker")
        with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file, **self._options) as process:
            try:
                wait_until(lambda: READY in log.read_text(), message=log.read_text)
                yield log
            finally:
                process.terminate()
                process.wait(PATIENCE)
        assert process.returncode == 0, log.read_text()

    def count_words_in_the_shell(self):
        self.write("session.txt", "".join(blocks(TUTORIAL, "pycon")))
        doctest = "import doctest; print(doctest.testfile('session.txt', module_relative=False))"
        assert re.fullmatch(r"TestResults\(failed=0, attempted=[1-9]\d*\)\n", said := self.shell(doctest)), said


@pytest.fixture
def project(installed, tmp_path, request):
    database = None  # SQLite, exactly as startproject sets it up.
    if settings.TEST_DB == "postgresql":
        url = request.getfixturevalue("postgres_server").create_database(f"tutorial_{uuid4().hex}")
        database = dj_database_url.parse(url)
    return Project(installed, tmp_path, database)


def test_the_whole_tutorial(project):
    assert "site-packages" in project.shell("import django_queuety; print(django_queuety.__file__)")
    project.type("python manage.py migrate")
    with project.worker() as log:
        project.count_words_in_the_shell()
        wait_until(lambda: "Run 1 counted 6 words." in log.read_text(), message=log.read_text)
        project.type("python manage.py queuety dispatch")
        status = project.type("python manage.py queuety status", "--watch")
    assert "1 x PermanentError" in status and "words.workflows:" in status and "keeps 2 results" in status

    source = (project.folder / "words/workflows.py").read_text()
    project.write("words/workflows.py", re.sub(r" +if .*\n +raise PermanentError.*\n", "", source))
    project.type("python manage.py createsuperuser", "--no-input", "--username", "admin", "--email", "a@example.com")
    project.shell(PRESS_RETRY)
    assert "Run 2 counted 3 words." in project.manage("queuety_worker", "--burst")
    assert "Ran 1 test" in project.type("python manage.py test")


def test_a_project_with_no_admin_and_a_foreign_key_to_runs(project):
    bare = "INSTALLED_APPS = ['django_queuety', 'words']\nMIDDLEWARE = TEMPLATES = []\n"
    project.write("mysite/settings.py", bare, append=True)
    project.write("mysite/urls.py", "urlpatterns = []\n")
    project.write(
        "words/models.py",
        "from django.db import models\n"
        "class Report(models.Model):\n"
        "    run = models.ForeignKey('django_queuety.Workflow', models.SET_NULL, null=True)\n",
    )
    project.manage("makemigrations", "words")
    project.type("python manage.py migrate")
    with project.worker() as log:
        project.count_words_in_the_shell()
        wait_until(lambda: "Run 1 counted 6 words." in log.read_text(), message=log.read_text)
    project.shell("from words.models import Report; Report.objects.create(run_id=1)")
    assert json.loads(project.manage("queuety", "status", 1, "--json"))["status"] == "completed"
    assert json.loads(project.manage("queuety", "prune", "--older-than", "0s", "--json"))["runs"] == 1
    assert project.shell("from words.models import Report; print(Report.objects.get().run_id)") == "None\n"

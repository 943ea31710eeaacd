"""One suite, run once for each database: QUEUETY_TEST_DB=sqlite (the default) or postgresql."""

import signal

import dj_database_url
import hypothesis
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connection, connections

from devtools.postgres import Postgres
from tests.support import probe as probes
from tests.support.commands import Command

hypothesis.settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("repeatable")

# A fixture that uses one of these, as `worker` uses `manage`, makes its tests slow too.
_SLOW_FIXTURES = {"manage", "live_server", "dist", "own_server"}
_SLOW_NAMES = {"subprocess", "multiprocessing", "succeed", "Postgres", "pgbouncer"}


def pytest_configure():
    # SIGTERM unwinds the fixtures as Ctrl-C does, so that no server or worker is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A shell's background job ignores Ctrl-C, and the commands that tests start would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_report_header():
    return f"database: {settings.TEST_DB}"


def _is_slow(item):
    """Whether a test starts a process or a browser, through a fixture or by itself."""
    if _SLOW_FIXTURES & set(item.fixturenames) or _SLOW_NAMES & set(item.function.__code__.co_names):
        return True
    # A fixture may ask for a worker only when its parameter says so.
    return "request" in item.fixturenames and item.name.endswith("[worker]")


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` selects by them.
def pytest_collection_modifyitems(config, items):
    for item in filter(_is_slow, items):
        item.add_marker("slow")
    other = "postgresql" if settings.TEST_DB == "sqlite" else "sqlite"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]


@pytest.fixture(scope="session")
def postgres_server():
    """The server of the test database. A test that stops a server makes its own `Postgres`."""
    with Postgres(durable=False) as server:
        yield server


@pytest.fixture(scope="session")
def database_url(request, tmp_path_factory):
    """The URL of the test database."""
    if settings.TEST_DB == "postgresql":
        return request.getfixturevalue("postgres_server").create_database("queuety")
    return f"sqlite:///{tmp_path_factory.mktemp('database') / 'db.sqlite3'}"


@pytest.fixture(scope="session")
def django_db_setup(django_test_environment, django_db_blocker, database_url):
    """In place of pytest-django's: the database is private already, and other processes must reach it."""
    location = dj_database_url.parse(database_url)
    connection.settings_dict.update({key: location[key] for key in ("NAME", "USER", "PASSWORD", "HOST", "PORT")})
    with django_db_blocker.unblock():
        call_command("migrate", verbosity=0)
    yield
    with django_db_blocker.unblock():
        connections.close_all()


@pytest.fixture
def manage(transactional_db, tmp_path_factory):
    """`manage("queuety", "list")` starts a `Command`. It takes the options of `support.commands.environment`."""
    started = []

    def start(*arguments, **options):
        started.append(Command(arguments, tmp_path_factory.mktemp("command") / "log", **options))
        return started[-1]

    yield start
    for command in started:
        command.kill()
        print(f"--- manage.py {' '.join(command.arguments)} (pid {command.pid})\n{command.log[-20_000:]}")


@pytest.fixture
def worker(manage):
    """`worker("--threads", 2, queuety={"WORKER_TIMEOUT": 1})` starts a real worker and waits until it is ready.

    It has one child process unless `--processes` is given. Pass `ready=False` not to wait.
    """

    def start(*arguments, ready=True, **options):
        command = manage("queuety_worker", "--processes", 1, *arguments, **options)
        if ready:
            command.wait_ready()
        return command

    return start


@pytest.fixture
def probe(tmp_path_factory, monkeypatch):
    """A `Probe` that `Probe.current()` finds, in this process and in the workers that the test starts."""
    folder = tmp_path_factory.mktemp("probe")
    monkeypatch.setenv(probes.VARIABLE, str(folder))
    return probes.Probe(folder)


@pytest.fixture
def signal_log(monkeypatch):
    """Records the four signals, in this process and in the workers that the test starts. Gives the records' manager."""
    from tests.app import models, receivers

    monkeypatch.setenv("QUEUETY_TEST_SIGNALS", "1")
    receivers.connect()
    yield models.SignalRecord.objects
    receivers.disconnect()

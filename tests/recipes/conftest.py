"""Each recipe's code becomes an installed app, in this process and in the workers that the test starts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection

from django_queuety.models import Step
from django_queuety.testing import drain
from tests.support import docs
from tests.support.invariants import invariants  # noqa: F401


@pytest.fixture(scope="module")
def project(request, tmp_path_factory):
    """A folder with the code of the test module's `PAGE`, and the name of the app in it."""
    folder = tmp_path_factory.mktemp("recipe")
    return folder, docs.extract(request.module.PAGE, folder)[0].parent.name


@pytest.fixture
def install(project, transactional_db, settings, monkeypatch, worker):
    """`install(**settings)` gives the app's `models` and `workflows` modules, and `worker()` to start a worker."""
    folder, name = project
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    models = []

    def install(**given):
        given["INSTALLED_APPS"] = [*settings.INSTALLED_APPS, name]
        for key, value in given.items():
            setattr(settings, key, value)
        app = apps.get_app_config(name)
        with connection.schema_editor() as editor:
            for model in app.get_models():
                editor.create_model(model)
                models.append(model)

        def start(*arguments, **options):
            started.append(worker(*arguments, settings=given, env={"PYTHONPATH": str(folder)}, **options))
            return started[-1]

        return SimpleNamespace(models=app.models_module, workflows=import_module(f"{name}.workflows"), worker=start)

    started = []
    yield install
    for command in started:
        command.kill()
    with connection.schema_editor() as editor:
        for model in reversed(models):
            editor.delete_model(model)


@pytest.fixture
def time_out():
    """`time_out()` drains, lets the waits that are then open run out, and drains again."""

    def time_out():
        drain()
        waits = Step.objects.filter(waits_for__in=("event", "approval"), deadline_us__isnull=False)
        waits.update(deadline_us=1, wake_us=1)
        drain()

    return time_out


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def serve():
    """`serve(answer)` gives a loopback URL. `answer(request, body)` returns (status, JSON, headers) or None."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if reply := answer(self, json.loads(body or "null")):
                    status, content, headers = reply
                    self.send_response(status)
                    for header in headers.items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(json.dumps(content).encode())

            do_GET = do_PUT = do_POST = do_DELETE = respond

        servers.append(server := Server(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()

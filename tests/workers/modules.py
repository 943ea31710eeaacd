"""A module of handlers that differs from one worker to the next, as during a rolling deploy."""

import importlib
import sys

NAME = "deployed_handlers"


class Releases:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        self._monkeypatch = monkeypatch

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        sys.modules.pop(NAME, None)

    def __call__(self, release, source):
        """Write the module, and return the environment in which a worker imports that release."""
        folder = self._folder / release
        folder.mkdir(exist_ok=True)
        (folder / f"{NAME}.py").write_text(source)
        return {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}

    def load(self, release):
        """Import a release into the test's own process."""
        self._monkeypatch.syspath_prepend(self._folder / release)
        return importlib.import_module(NAME)

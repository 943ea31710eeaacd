import os

from django.apps import AppConfig


class TestAppConfig(AppConfig):
    name = "tests.app"

    def ready(self):
        # Optional, because the engine takes another path when a signal has no receiver.
        if os.environ.get("QUEUETY_TEST_SIGNALS"):
            from tests.app import receivers

            receivers.connect()

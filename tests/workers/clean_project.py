"""An app whose start-up sets things that every job should then find."""

from contextvars import ContextVar

import sentry_sdk
from asgiref.local import Local
from django.apps import AppConfig

from tests.support import Probe

plain = ContextVar("plain", default="unset")
trail = ContextVar("trail")
local = Local()


class SetUpConnections(AppConfig):
    name = "tests.support"

    def ready(self):
        from tests.workers import messes

        messes.connect_set_up()


class SetUpContext(AppConfig):
    name = "tests.support"

    def ready(self):
        plain.set("start-up")
        trail.set(["start-up"])
        local.trail = ["start-up"]
        # Every event ends in `note_event`, so nothing is sent.
        sentry_sdk.init(dsn="http://key@127.0.0.1/1", transport=_Nowhere, before_send=note_event, integrations=[])
        sentry_sdk.set_tag("region", "north")


class _Nowhere(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        """It drops whatever else the SDK would send."""


def note_event(event, hint):
    Probe.current().note("sentry", user=event.get("user"), tags=event.get("tags"))

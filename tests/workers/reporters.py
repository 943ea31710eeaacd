"""Logging handlers. Django imports them before any model can be imported."""

import logging
import traceback

from tests.support import Probe


class Reporter(logging.Handler):
    """Notes what an error tracker would get."""

    def emit(self, record):
        _, error, frames = record.exc_info or (None, None, None)
        function = frames and traceback.extract_tb(frames)[-1].name
        line = record.getMessage()
        Probe.current().note("logged", level=record.levelname, error=type(error).__name__, function=function, line=line)


class BrokenReporter(logging.Handler):
    def emit(self, record):
        if record.exc_info:
            raise SystemExit

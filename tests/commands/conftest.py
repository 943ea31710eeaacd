import io
import json

import pytest
from django.core.management import call_command

from tests.support.invariants import invariants  # noqa: F401


@pytest.fixture
def queuety(db):
    """Runs `manage.py queuety` in this process and gives its output, decoded if `--json` is among the arguments."""

    def run(*arguments, **options):
        out = io.StringIO()
        call_command("queuety", *arguments, stdout=out, **options)
        return json.loads(out.getvalue()) if "--json" in arguments else out.getvalue()

    return run

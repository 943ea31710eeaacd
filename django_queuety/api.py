"""Dispatching and operating runs.

Projects import this package before Django has loaded its apps. The engine needs the models, so each function here
imports it when it is called.
"""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias
from uuid import UUID

from django_queuety import codec, context, db
from django_queuety.definition.plan import NEXT_STEP
from django_queuety.exceptions import SerializationError
from django_queuety.text import storable
from django_queuety.units import to_seconds, to_us

if TYPE_CHECKING:
    from django_queuety.models import Workflow

Key: TypeAlias = str | int | UUID | None
RunOrId: TypeAlias = "Workflow | int | str"


def _session() -> db.Session:
    session = db.borrow()
    session.skew_us = context.skipped_us.get()
    return session


def dispatch(
    name: str,
    definition: str,
    state: Mapping[str, Any] | None,
    idempotency_key: Key,
    unique_key: Key,
    delay: float | timedelta | None,
) -> "Workflow":
    from django_queuety.engine import start

    idempotency_key, unique_key = _key("idempotency_key", idempotency_key), _key("unique_key", unique_key)
    try:
        delay_us = 0 if delay is None else to_us(to_seconds(delay))
    except ValueError as error:
        raise ValueError(f"delay {error}, not {delay!r}.") from None
    entries = codec.encode_state({} if state is None else state)
    if state and NEXT_STEP in state:
        raise SerializationError(f"Cannot store state[{NEXT_STEP!r}]: only a handler can return that key.")

    return start.dispatch(_session(), start.NewRun(name, definition, entries, idempotency_key, unique_key, delay_us))


def _key(name: str, key: Key) -> str | None:
    if key is None:
        return None
    if isinstance(key, bool) or not isinstance(key, str | int | UUID):
        raise ValueError(f"{name} must be a str, an int or a UUID, not {type(key).__name__}.")
    text = str(key)
    if not text.strip():
        raise ValueError(f"{name} is empty. Pass None for no key.")
    if len(text) > 255 or storable(text, 255) != text:
        raise ValueError(f"{name} must be at most 255 characters, with no NUL or lone surrogate.")
    return text


def retry_workflow(run: RunOrId) -> "Workflow":
    """Run a failed run's missing and failed branches again, each with a fresh attempt budget."""
    from django_queuety.engine import control

    return _operate(control.retry, run)


def cancel_workflow(run: RunOrId) -> "Workflow":
    """End a running, paused or failed run, and stop its branches."""
    from django_queuety.engine import control

    return _operate(control.cancel, run)


def pause_workflow(run: RunOrId) -> "Workflow":
    """Start no further job of a running run. Those that are running finish."""
    from django_queuety.engine import control

    return _operate(control.pause, run)


def resume_workflow(run: RunOrId) -> "Workflow":
    """Let a paused run go on."""
    from django_queuety.engine import control

    return _operate(control.resume, run)


def _operate(transition: Callable[[db.Session, int], None], run: RunOrId) -> "Workflow":
    """Returns the run as it now is: the one given, refreshed."""
    from django_queuety.models import Workflow

    if isinstance(run, Workflow):
        transition(_session(), run.pk)
        run.refresh_from_db()
        return run
    if isinstance(run, bool) or not isinstance(run, int | str) or not str(run).strip().isdecimal():
        raise TypeError(f"Expected a workflow run or its id, not {run!r}.")
    if int(run) >= 2**63:
        raise Workflow.DoesNotExist(f"Workflow run {run} does not exist.")
    transition(_session(), int(run))
    return Workflow.objects.get(pk=int(run))

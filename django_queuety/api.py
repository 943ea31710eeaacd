"""Dispatching and operating runs."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias
from uuid import UUID

from django.apps import apps
from django.db import IntegrityError

from django_queuety import codec, context, db
from django_queuety.definition import NEXT_STEP
from django_queuety.engine import control
from django_queuety.engine.start import start
from django_queuety.exceptions import SerializationError
from django_queuety.text import storable
from django_queuety.units import to_seconds, to_us
from django_queuety.vocabulary import LIVE

if TYPE_CHECKING:
    from django_queuety.models import Workflow

Key: TypeAlias = str | int | UUID | None
RunOrId: TypeAlias = "Workflow | int | str"


def _model() -> "type[Workflow]":
    # Users import this package in modules that load before the app registry is ready.
    return apps.get_model("django_queuety", "Workflow")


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
    idempotency_key, unique_key = _key("idempotency_key", idempotency_key), _key("unique_key", unique_key)
    try:
        delay_us = 0 if delay is None else to_us(to_seconds(delay))
    except ValueError as error:
        raise ValueError(f"delay {error}, not {delay!r}.") from None
    entries = codec.encode_state({} if state is None else state)
    if state and NEXT_STEP in state:
        raise SerializationError(f"Cannot store state[{NEXT_STEP!r}]: only a handler can return that key.")

    model, session = _model(), _session()
    while True:
        keys = {"idempotency_key": idempotency_key, "unique_key": unique_key}
        if fields := start(session, name, definition, entries, delay_us=delay_us, **keys):
            columns = [field.attname for field in model._meta.concrete_fields]
            return model.from_db(session.connection.alias, columns, [fields[column] for column in columns])
        runs = model.objects.filter(name=name)
        if idempotency_key and (holder := runs.filter(idempotency_key=idempotency_key).first()):
            return holder
        if unique_key and (holder := runs.filter(unique_key=unique_key, status__in=LIVE).first()):
            return holder
        if not idempotency_key and not unique_key:
            raise IntegrityError("The next workflow id is taken. Run `manage.py sqlsequencereset django_queuety`.")
        # The holder ended or was pruned in between, so the key is free again.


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
    return _operate(control.retry, run)


def cancel_workflow(run: RunOrId) -> "Workflow":
    """End a running, paused or failed run, and stop its branches."""
    return _operate(control.cancel, run)


def pause_workflow(run: RunOrId) -> "Workflow":
    """Start no further job of a running run. Those that are running finish."""
    return _operate(control.pause, run)


def resume_workflow(run: RunOrId) -> "Workflow":
    """Let a paused run go on."""
    return _operate(control.resume, run)


def _operate(transition: Callable[[db.Session, int], None], run: RunOrId) -> "Workflow":
    """Returns the run as it now is: the one given, refreshed."""
    model = _model()
    if isinstance(run, model):
        transition(_session(), run.pk)
        run.refresh_from_db()
        return run
    if isinstance(run, bool) or not isinstance(run, int | str) or not str(run).strip().isdecimal():
        raise TypeError(f"Expected a workflow run or its id, not {run!r}.")
    if int(run) >= 2**63:
        raise model.DoesNotExist(f"Workflow run {run} does not exist.")
    transition(_session(), int(run))
    return model.objects.get(pk=int(run))

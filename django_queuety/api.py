"""Dispatching and operating runs.

Projects import this package before Django has loaded its apps. The engine needs the models, so each function here
imports it when it is called.
"""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias
from uuid import UUID

from asgiref.sync import sync_to_async

from django_queuety import codec, context, db
from django_queuety.definition.plan import NEXT_STEP
from django_queuety.exceptions import SerializationError
from django_queuety.kinds.approval import Decision
from django_queuety.text import storable
from django_queuety.units import to_seconds, to_us

if TYPE_CHECKING:
    from django.contrib.auth.base_user import AbstractBaseUser
    from django.contrib.auth.models import AnonymousUser

    from django_queuety.models import Workflow

Key: TypeAlias = str | int | UUID | None
Decider: TypeAlias = "AbstractBaseUser | AnonymousUser | str | None"
RunOrId: TypeAlias = "Workflow | int | str"
Visit: TypeAlias = int | str | None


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
        raise ValueError(f"{name} is empty. For no key, leave it out.")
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


def wake_workflow(run: RunOrId) -> "Workflow":
    """End a run's `sleep` now."""
    from django_queuety.engine import control

    return _operate(control.wake, run)


def approve_workflow(run: RunOrId, *, by: Decider = None, comment: str = "", visit: Visit = None) -> "Workflow":
    """Approve the run's open approval. Given `visit`, only if it is that visit's."""
    return _decide(run, _decision(True, by, comment), visit)


def reject_workflow(run: RunOrId, *, by: Decider = None, comment: str = "", visit: Visit = None) -> "Workflow":
    """Reject the run's open approval, which cancels the run or takes it to the step `on_reject`."""
    return _decide(run, _decision(False, by, comment), visit)


def _decision(approved: bool, by: Decider, comment: str) -> Decision:
    if by is not None and not isinstance(by, str):
        if not hasattr(by, "get_username"):
            raise TypeError(f"by must be a user, a username or None, not {type(by).__name__}.")
        by = str(by.get_username())
    if not isinstance(comment, str):
        raise TypeError(f"comment must be a str, not {type(comment).__name__}.")
    return Decision(approved, by or None, comment)


def _decide(run: RunOrId, decision: Decision, visit: Visit) -> "Workflow":
    from django_queuety.engine import control

    if isinstance(visit, str) and visit.strip().isdecimal():  # As a form gives it.
        visit = int(visit)
    if visit is not None and type(visit) is not int:
        raise TypeError(f"visit must be an int or its digits, not {visit!r:.40}.")
    return _operate(partial(control.decide, decision=decision, visit=visit), run)


def send_event(run: RunOrId, event: str, payload: object = None, *, idempotency_key: Key = None) -> bool:
    """Store an event for the run, in the caller's transaction. False if it has had one with this key already."""
    from django_queuety.engine import events

    if not isinstance(event, str):
        raise TypeError(f"event must be a name, not {type(event).__name__}.")
    key = _key("idempotency_key", idempotency_key)
    stored = codec.as_entry(codec.encode(payload, "the payload"))
    return events.send(_session(), _id_of(run), str.__str__(event), stored, key)


async def asend_event(run: RunOrId, event: str, payload: object = None, *, idempotency_key: Key = None) -> bool:
    return await sync_to_async(send_event)(run, event, payload, idempotency_key=idempotency_key)


def _operate(transition: Callable[[db.Session, int], None], run: RunOrId) -> "Workflow":
    """Returns the run as it now is: the one given, refreshed."""
    from django_queuety.models import Workflow

    run_id = _id_of(run)
    transition(_session(), run_id)
    if isinstance(run, Workflow):
        run.refresh_from_db()
        return run
    return Workflow.objects.get(pk=run_id)


def _id_of(run: RunOrId) -> int:
    from django_queuety.models import Workflow

    if isinstance(run, Workflow):
        return run.pk
    if isinstance(run, bool) or not isinstance(run, int | str) or not str(run).strip().isdecimal():
        raise TypeError(f"Expected a workflow run or its id, not {run!r}.")
    if int(run) >= 2**63:
        raise Workflow.DoesNotExist(f"Workflow run {run} does not exist.")
    return int(run)

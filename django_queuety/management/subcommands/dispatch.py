import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError
from django.utils import timezone

from django_queuety.builder import WorkflowBuilder
from django_queuety.conf import did_you_mean
from django_queuety.management import arguments
from django_queuety.management.subcommands.base import Subcommand, announce
from django_queuety.management.terminal import Terminal

_JSON_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


class Dispatch(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("path", metavar="PATH", help="A module-level workflow, such as shop.workflows.send_invoices.")
        add("--state", metavar="JSON", help="The first state, as a JSON object (default: {}).")
        add("--state-file", metavar="FILE", help="Read that object from a file, or from standard input for -.")
        add("--idempotency-key", metavar="KEY", help="Start nothing if any run of this workflow has this key.")
        add("--unique-key", metavar="KEY", help="Start nothing if a running or paused one has this key.")
        add("--delay", type=arguments.duration, metavar="TIME", help="Start after this long, such as 90s or 2h.")

    def run(self, options: Namespace, out: Terminal) -> None:
        flow, state = _find(options.path), _read_state(options)
        began = timezone.now()
        try:
            run = flow.dispatch(
                state, idempotency_key=options.idempotency_key, unique_key=options.unique_key, delay=options.delay
            )
        except ValueError as error:
            raise CommandError(error) from error
        has_key = options.idempotency_key is not None or options.unique_key is not None
        # A new run is stamped by this process's clock, during the call.
        if has_key and not options.json and not began <= run.created_at <= timezone.now():
            out.note(f"Nothing was started: run {run.pk} already holds the key.")
        announce(run, options, out)


def _find(path: str) -> WorkflowBuilder:
    module_name, _, name = path.strip().replace(":", ".").rpartition(".")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise CommandError(f"PATH must be a dotted path, such as shop.workflows.send_invoices, not {path!r}.")
    try:
        module = import_module(module_name)
        found = getattr(module, name, None)
    except Exception as error:  # Importing runs the project's code.
        raise CommandError(f"Cannot import {module_name}: {type(error).__name__}: {error}") from error
    if isinstance(found, WorkflowBuilder):
        return found
    known = [key for key, value in vars(module).items() if isinstance(value, WorkflowBuilder)]
    hint = did_you_mean(name, known) if known else "PATH is a module, then the name of a workflow in it."
    raise CommandError(f"{module_name} has no workflow {name!r}. {hint}")


def _read_state(options: Namespace) -> Any:
    if options.state_file is None:
        if not isinstance(options.state, str):  # Absent, or a dict from `call_command`.
            return options.state
        if options.state == "-" or os.path.isfile(options.state.removeprefix("@")):
            raise CommandError("--state takes the JSON itself. For a file or standard input, use --state-file.")
        return _parse(options.state, "--state")
    if options.state is not None:
        raise CommandError("Give --state or --state-file, not both.")
    if options.state_file == "-":
        return _parse(sys.stdin.buffer.read(), "Standard input")
    try:
        return _parse(Path(options.state_file).read_bytes(), str(options.state_file))
    except OSError as error:
        raise CommandError(f"Cannot read {options.state_file}: {error.strerror}.") from error


def _parse(text: str | bytes, source: str) -> dict[str, Any]:
    if not text.strip():
        raise CommandError(f"{source} is empty. For no state, give {{}}.")
    try:
        state = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise CommandError(f"{source} is not UTF-8: {error.reason} at byte {error.start}.") from error
    except json.JSONDecodeError as error:
        near = error.doc[error.pos : error.pos + 20]
        raise CommandError(f"{source} is not valid JSON: {error}" + (f", at {near!r}." if near else ".")) from error
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{source} cannot be read: {error}") from error
    if not isinstance(state, dict):
        kind = _JSON_KINDS.get(type(state), "a number")
        raise CommandError(f'{source} must be a JSON object, such as {{"site_id": 42}}, not {kind}.')
    return state


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object.")
    return found

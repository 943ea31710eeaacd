"""A JSON value that is given on the command line, in a file or on standard input."""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError

_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


def read(flag: str, given: object, file: str | None, *, object_only: bool = False) -> Any:
    """The value of the pair of flags `flag` and `flag-file`, or None if neither is given."""
    text: str | bytes
    if file is None:
        if not isinstance(given, str):  # Absent, or a value from `call_command`.
            return given
        if given == "-" or os.path.isfile(given.removeprefix("@")):
            raise CommandError(f"{flag} takes the JSON itself. For a file or standard input, use {flag}-file.")
        source, text = flag, given
    elif given is not None:
        raise CommandError(f"Give {flag} or {flag}-file, not both.")
    else:
        source, text = "Standard input" if file == "-" else str(file), _read_file(file)
    if not text.strip():
        raise CommandError(
            f"{source} is empty. For no {flag.removeprefix('--')}, give {'{}' if object_only else 'null'}."
        )
    value = _parse(text, source)
    if object_only and not isinstance(value, dict):
        kind = _KINDS.get(type(value), "a number")
        raise CommandError(f'{source} must be a JSON object, such as {{"site_id": 42}}, not {kind}.')
    return value


def _read_file(file: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise CommandError(f"Cannot read {file}: {error.strerror}.") from error


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise CommandError(f"{source} is not UTF-8: {error.reason} at byte {error.start}.") from error
    except json.JSONDecodeError as error:
        near = error.doc[error.pos : error.pos + 20]
        raise CommandError(f"{source} is not valid JSON: {error}" + (f", at {near!r}." if near else ".")) from error
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{source} cannot be read: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object.")
    return found

"""Python's values as the parameters of a PostgreSQL statement."""

import json
import struct
from typing import Any

from psycopg.pq import Format

_TEXT, _BINARY = Format.TEXT.value, Format.BINARY.value
_TEXT_OID = 25
_array_header = struct.Struct("!5i").pack  # Dimensions, has nulls, element type, length, lower bound.
_length = struct.Struct("!i").pack
_NULL = _length(-1)
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def to_parameter(value: Any) -> Any:
    """A list of integers or flags as an array's text, which takes the type of its place. Others stay as they are."""
    if type(value) is list and not isinstance(next((part for part in value if part is not None), None), str):
        return f"{{{_dumps(value)[1:-1]}}}"
    return value


def _text_array(values: list[str | None]) -> bytes:
    """In binary, so that neither side has to escape or scan users' data."""
    parts = [_array_header(1, 1, _TEXT_OID, len(values), 1)]
    parts += [_NULL if value is None else _length(len(data := value.encode())) + data for value in values]
    return b"".join(parts)


def bind(params: list[Any]) -> tuple[list[bytes | None], list[int]]:
    """The values as libpq takes them, and the format of each."""
    values: list[bytes | None] = []
    formats = [_TEXT] * len(params)
    for value in params:
        if type(value) is list and type(value := to_parameter(value)) is list:
            formats[len(values)] = _BINARY
            values.append(_text_array(value))
        else:
            values.append(None if value is None else str(value).encode())
    return values, formats

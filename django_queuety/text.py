"""Users' text on its way to a text column, a log or a terminal."""

from typing import Any


def storable(text: str, limit: int) -> str:
    """Cut to about `limit` characters, with what a text column refuses written as escapes."""
    text = str.__str__(text)  # A subclass could override every method that follows.
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]}[... {len(text) - 2 * half:,} characters cut ...]{text[-half:]}"
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")


def printable(text: str, *, multiline: bool = False) -> str:
    """With every character that could drive a terminal or forge a log line written as an escape."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (multiline and char == "\n") else char.encode("unicode_escape").decode()
        for char in text
    )


def summary_of(error: BaseException) -> str:
    """An error's type and first line, in ASCII, which a database of any encoding can store."""
    first_line, _, _ = str(error).strip().partition("\n")
    return to_ascii(storable(f"{type(error).__name__}: {first_line}", 400))


def to_ascii(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()


def class_path(named: Any) -> str:
    """The dotted name of a class or a function."""
    return f"{named.__module__}.{named.__qualname__}"

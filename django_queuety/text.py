"""Users' text on its way to a text column, a log or a terminal."""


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

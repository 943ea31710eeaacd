"""Event loops that a job leaves on its thread."""

import asyncio
import threading


class _Here(threading.local):
    spoiled = False


_here = _Here()


def is_running() -> bool:
    return asyncio._get_running_loop() is not None


def disown() -> None:
    """Forget a loop that was left running, as sync Playwright leaves one. Django would refuse every query."""
    if asyncio._get_running_loop() is not None:
        asyncio._set_running_loop(None)
        _here.spoiled = True


def clear() -> bool:
    """Ready the thread for another job. False if it has to be replaced: a loop may have left more on it."""
    asyncio.set_event_loop(None)
    return not _here.spoiled

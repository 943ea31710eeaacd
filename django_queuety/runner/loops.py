"""Event loops that a job leaves on its thread."""

import asyncio
import threading


class _Here(threading.local):
    spoiled = False


_here = _Here()


is_running = asyncio._get_running_loop  # It gives None where `get_running_loop` would raise, which is slow.


def disown() -> None:
    """Forget a loop that was left running, as sync Playwright leaves one. Django would refuse every query."""
    if is_running():
        asyncio._set_running_loop(None)
        _here.spoiled = True


def clear() -> bool:
    """Ready the thread for another job. False if it has to be replaced: a loop may have left more on it."""
    asyncio.set_event_loop(None)
    return not _here.spoiled

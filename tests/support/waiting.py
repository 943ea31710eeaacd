import time

PATIENCE = 30  # Seconds. Only a failing test waits this long.
INTERVAL = 0.01


def wait_until(condition, timeout=PATIENCE, message=None):
    """Return the first true value of `condition()`. `message`, text or a callable, says what never came."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            detail = message() if callable(message) else message or f"the last value was {value!r}"
            raise AssertionError(f"Still waiting after {timeout} s: {detail}")
        time.sleep(INTERVAL)
    return value

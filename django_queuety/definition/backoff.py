"""The delay before another attempt."""

import random
from collections.abc import Sequence

STRATEGIES = ("fixed", "linear", "exponential")
MAX_DELAY = 3600.0
_jitter = random.SystemRandom()  # Apart from the global generator, which a project may have seeded.


def delay(backoff: str | Sequence[float], base: float, failures: int) -> float:
    """Seconds to wait after failure number `failures`, counted from 1."""
    if not isinstance(backoff, str):
        return backoff[min(failures, len(backoff)) - 1]
    factor = {"fixed": 1, "linear": failures, "exponential": 2.0 ** min(failures - 1, 64)}[backoff]
    return min(base * factor * _jitter.uniform(1, 1.1), MAX_DELAY)

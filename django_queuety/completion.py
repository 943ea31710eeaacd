"""The completion rule."""

import math
from fractions import Fraction
from functools import lru_cache

from django_queuety.vocabulary import StepStatus


@lru_cache(maxsize=256)
def tolerated(max_failures: int | str, total: int) -> int:
    if isinstance(max_failures, int):
        return max_failures
    return math.floor(Fraction(max_failures.removesuffix("%")) * total / 100)


def verdict(
    *, needed: int | None, total: int, succeeded: int, failed: int, tolerated: int = 0, fail_fast: bool = True
) -> bool | None:
    """True once the step has succeeded, False once it has failed, and None while it is open.

    `needed` is the number of successes that ends a race, and None for mode ALL.
    """
    if needed is not None:
        if succeeded >= needed:
            return True
        return False if total - failed < needed else None
    ended = succeeded + failed == total
    if failed > tolerated and (fail_fast or ended):
        return False
    return True if ended else None


def can_retry(status: str, total: int, needed: int | None) -> bool:
    """Whether going on with a step could make it succeed. It could not if it has too few branches."""
    return status == StepStatus.FAILED and total >= (needed or 1)

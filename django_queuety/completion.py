"""The completion rule."""

import math
from fractions import Fraction

from django_queuety.vocabulary import StepStatus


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


def can_retry(status: str, failed: int, total: int, needed: int | None) -> bool:
    """Whether running a step's failed branches again could make it succeed."""
    return status == StepStatus.FAILED and failed > 0 and total >= (needed or 0)

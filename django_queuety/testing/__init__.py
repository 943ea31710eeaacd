"""Running workflows in tests, with no worker."""

from contextvars import copy_context

from django_queuety.testing.inline import InlineWorker

__all__ = ["drain"]


def drain(*, max_runs: int = 1000, max_repeats: int = 2500) -> int:
    """Run all pending jobs and deliver all signals, through the real engine. Returns the number of attempts made.

    Backoffs, delays and rate limits are skipped, not waited for. Work that never ends raises `QueuetyError`:
    once handlers and receivers have dispatched more than `max_runs` runs, or one job of a run has started
    more than `max_repeats` times, over all its attempts, retries and visits.
    """
    return copy_context().run(InlineWorker(max_runs, max_repeats).finish)

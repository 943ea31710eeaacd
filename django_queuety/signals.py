"""Durable signals. The sender is `Workflow`; workers deliver them after the commit, at least once."""

from collections.abc import Callable
from typing import Any

from django.dispatch import Signal

from django_queuety import compat
from django_queuety.text import class_path

__all__ = ["for_each_settled", "workflow_cancelled", "workflow_completed", "workflow_failed"]


class DurableSignal(Signal):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def named_receivers(self, sender: type) -> list[tuple[str, Callable[..., Any]]]:
        """Each receiver, under a name that is the same in every process. Names may repeat."""
        if not self.receivers:
            return []
        receivers = compat.live_receivers(self, sender)
        return [(_name(receiver), receiver) for receiver in receivers]


def _name(receiver: Any) -> str:
    target = getattr(receiver, "func", receiver)
    return class_path(target if hasattr(target, "__qualname__") else type(target))


workflow_completed = DurableSignal("workflow_completed")
workflow_cancelled = DurableSignal("workflow_cancelled")
workflow_failed = DurableSignal("workflow_failed")
for_each_settled = DurableSignal("for_each_settled")

BY_NAME = {
    signal.name: signal for signal in (workflow_completed, workflow_cancelled, workflow_failed, for_each_settled)
}

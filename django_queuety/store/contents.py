"""A run's definition and state, which are too large to read with every lock."""

from functools import cached_property

from django_queuety import codec, plans
from django_queuety.codec import Entries
from django_queuety.definition.plan import Plan


class Contents:
    """Both at one revision of the run. They never change, so a worker can cache them."""

    def __init__(self, definition: str, state: Entries, unreadable: str = "") -> None:
        self.definition = definition
        self.plan: Plan = plans.read_plan(definition)
        self.state = state
        self.unreadable = unreadable  # If set, `state` is empty, and this says why.
        self._items: dict[str, codec.Items] = {}

    @classmethod
    def read(cls, definition: str, stored_state: str) -> "Contents":
        try:
            return cls(definition, codec.split_state(stored_state))
        except ValueError:
            return cls(definition, {}, "the run's stored state cannot be read: a line is not a key and a value.")

    @cached_property
    def size(self) -> int:
        """About the state's size as it is stored, in bytes."""
        return sum(map(len, self.state)) + sum(map(len, self.state.values()))

    def items(self, key: str) -> codec.Items:
        """The stored elements of `state[key]`. The state cannot change during a step, so they are frozen."""
        if key not in self._items:
            self._items[key] = codec.Items(self.state[codec.encode(key)])
        return self._items[key]


NOT_READ = Contents("", {})

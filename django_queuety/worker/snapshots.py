"""Putting an object's attributes back as they were."""

from typing import Any

from django_queuety import compat

_CONTAINERS = (list, dict, set)


def shallow_copy(value: Any) -> Any:
    return value.copy() if type(value) in _CONTAINERS else value


class Snapshot:
    """What cached properties work out later is kept, such as the server's version, because it may take a query."""

    def __init__(self, instance: object, *, forget: tuple[str, ...] = ()) -> None:
        self._instance = instance
        self._values = {name: shallow_copy(value) for name, value in vars(instance).items()}
        self._containers = [(name, value) for name, value in self._values.items() if type(value) in _CONTAINERS]
        self._cached = compat.cached_properties(type(instance)).difference(forget)  # type: ignore[arg-type]

    def restore(self) -> None:
        attributes, values = vars(self._instance), self._values
        attributes.update(values)
        if len(attributes) > len(values):
            for name in attributes.keys() - values.keys():
                if name in self._cached:
                    values[name] = attributes[name]
                else:
                    del attributes[name]
        for name, value in self._containers:
            attributes[name] = value.copy()

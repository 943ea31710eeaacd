"""A scenario is a generator of figures. It is handed the function that scales its sizes."""

import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Protocol

from benchmarks import site
from benchmarks.output import number
from benchmarks.wide import scenarios


@dataclass(frozen=True)
class Figure:
    label: str
    values: dict[str, float]  # By unit.
    limits: dict[str, float] = field(default_factory=dict)  # The most that is acceptable, by unit.

    @property
    def reading(self) -> str:
        return ", ".join(f"{number(value)} {unit}" for unit, value in self.values.items())

    @property
    def verdict(self) -> str:
        return ", ".join(
            f"{'within' if self.values[unit] <= limit else 'MISSED'} {number(limit)} {unit}"
            for unit, limit in self.limits.items()
        )


class Size(Protocol):
    def __call__(self, size: int, /, *, least: int = ...) -> int: ...


Figures = Iterator[Figure]
Body = Callable[[Size], Figures]


@dataclass(frozen=True)
class Scenario:
    body: Body
    summary: str
    needs_postgres: bool


_SCENARIOS: dict[str, Scenario] = {}


def scenario(summary: str, *, needs_postgres: bool = False) -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        _SCENARIOS[body.__name__.replace("_", "-")] = Scenario(body, summary, needs_postgres)
        return body

    return register


def load_scenarios() -> dict[str, Scenario]:
    site.set_up()
    for module in pkgutil.iter_modules(scenarios.__path__, f"{scenarios.__name__}."):
        import_module(module.name)
    return _SCENARIOS

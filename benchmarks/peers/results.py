import statistics
from dataclasses import dataclass, field

from benchmarks.output import number
from benchmarks.peers.catalogue import WORKLOADS


@dataclass
class Result:
    """One system's trials of one workload."""

    system: str
    workload: str
    size: int
    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def unit(self) -> str:
        return WORKLOADS[self.workload].unit

    @property
    def title(self) -> str:
        return WORKLOADS[self.workload].title.format(size=self.size)

    @property
    def speed(self) -> float:
        """Higher is faster, whatever the unit."""
        return self.median if WORKLOADS[self.workload].is_rate else 1 / self.median

    def __str__(self) -> str:
        return f"{number(self.median)} {self.unit}"

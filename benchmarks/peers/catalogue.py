"""The workloads, the systems and which runs which."""

from dataclasses import dataclass
from typing import Literal

IO_SLEEP = 0.05
IO_SLOTS = 100
SLOW_SHARE = 0.2


@dataclass(frozen=True)
class Workload:
    shape: Literal["fanout", "many", "latency", "io"]
    size: int
    title: str
    once: bool = False  # Long enough to average itself.

    @property
    def unit(self) -> str:
        return {"fanout": "branches/s", "many": "runs/s", "latency": "ms", "io": "s"}[self.shape]

    @property
    def is_rate(self) -> bool:
        return self.shape in ("fanout", "many")


WORKLOADS = {
    "fanout": Workload("fanout", 10_000, "One run of {size:,} branches and the join"),
    "many": Workload("many", 500, "{size:,} runs of 10 branches"),
    "latency": Workload("latency", 50, "Median time of a 3-branch run"),
    "io": Workload("io", 2_000, "{size:,} branches of 50 ms, 100 at a time"),
    "io-async": Workload("io", 2_000, "{size:,} async branches of 50 ms, 100 at a time"),
    "atomic": Workload("fanout", 10_000, "{size:,} atomic branches that each insert a row"),
    "fanout-100k": Workload("fanout", 100_000, "One run of {size:,} branches"),
    "fanout-1m": Workload("fanout", 1_000_000, "One run of {size:,} branches", once=True),
    "sqlite": Workload("fanout", 10_000, "One run of {size:,} branches on SQLite"),
}
SHARED = ("fanout", "many", "latency", "io")


@dataclass(frozen=True)
class System:
    title: str
    module: str  # In `benchmarks.peers.systems`.
    package: str
    workloads: tuple[str, ...]
    joins: bool = True
    slow: bool = False  # Unless --full is given, it runs once, and at SLOW_SHARE of the size where a rate is measured.


SYSTEMS = {
    "queuety": System("django-queuety", "queuety", "django-queuety", tuple(WORKLOADS)),
    "pgqueuer": System("PgQueuer, no results or join", "pgqueuer", "pgqueuer", ("fanout", "io"), joins=False),
    "pgqueuer-join": System("PgQueuer, hand-made join", "pgqueuer", "pgqueuer", ("fanout", "many", "latency")),
    "celery": System("Celery chord, Redis, not durable", "celery", "celery", SHARED, slow=True),
    "dbos": System("DBOS, queued child workflows", "dbos", "dbos", SHARED, slow=True),
    "dbos-steps": System("DBOS, async steps in one process", "dbos", "dbos", SHARED, slow=True),
    "procrastinate": System(
        "Procrastinate, no results or join", "procrastinate", "procrastinate", ("fanout", "io"), joins=False, slow=True
    ),
    "procrastinate-join": System(
        "Procrastinate, hand-made join", "procrastinate", "procrastinate", ("many", "latency"), slow=True
    ),
    # Its worker runs one task at a time, so it has no way to run 100 at once.
    "django-tasks-db": System(
        "django-tasks-db, caller joins", "django_tasks_db", "django-tasks-db", ("fanout", "many", "latency"), slow=True
    ),
}

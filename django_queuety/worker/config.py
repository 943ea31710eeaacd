import secrets
from dataclasses import dataclass, field
from functools import cached_property

from django_queuety.vocabulary import Pool


@dataclass(frozen=True)
class WorkerConfig:
    processes: int = 2
    threads: int = 8
    async_slots: int = 100
    queues: tuple[str, ...] = ()
    burst: bool = False
    grace: float = 25.0
    max_jobs: int | None = None
    max_memory_mb: int | None = None
    verbosity: int = 1
    command: tuple[str, ...] = ()  # The interpreter's arguments that start a child through the project's script.
    id: int = field(init=False, default_factory=lambda: secrets.randbits(48))  # Of its `Worker` row.

    @cached_property
    def slots(self) -> dict[str, int]:
        """In each process. Signals have threads of their own, so that a slow receiver holds up no run."""
        return {
            Pool.THREAD.value: self.threads,
            Pool.ASYNC.value: self.async_slots,
            Pool.SIGNAL.value: max(2, self.threads // 2),
        }

    @property
    def sync_threads(self) -> int:
        """The threads in each process on which async handlers' ORM calls run."""
        return max(1, self.threads // 4)

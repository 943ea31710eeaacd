"""Who is working, by the database's clock."""

from dataclasses import dataclass

from django_queuety import db
from django_queuety.models import Worker


def now_us() -> int:
    return int(db.borrow().query("SELECT NOW_US")[0][0])


@dataclass(frozen=True)
class Fleet:
    """The live workers at one moment."""

    now_us: int
    workers: list[Worker]

    def serving(self, queue: str) -> list[Worker]:
        """Those that would take a job from this queue."""
        return [worker for worker in self.workers if not worker.stopping and queue in (worker.queues or [queue])]


def live_fleet() -> Fleet:
    now = now_us()
    return Fleet(now, list(Worker.objects.filter(expires_us__gt=now).order_by("started_us")))


def slots(worker: Worker) -> int:
    """How many jobs it can run at once, `def` and `async def` together."""
    return worker.processes * (worker.threads + worker.async_slots)

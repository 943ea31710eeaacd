"""Who is working, by the database's clock."""

from dataclasses import dataclass

from django_queuety import db
from django_queuety.leases import Leases
from django_queuety.models import Step, Worker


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


def held_steps(worker: Worker, most: int = 50) -> list[tuple[Step, int]]:
    """The steps that it holds jobs of, each with how many."""
    steps = Step.every.filter(busy=True, leases__contains=f"[{worker.pk},[").select_related("workflow").order_by()
    held = []
    for step in steps.only("name", "leases", "workflow__name")[:most]:
        leases = Leases(step.leases)
        tokens = [token for token, owner in leases.owners().items() if owner == worker.pk]
        held.append((step, sum(len(leases.held(token)) for token in tokens)))
    return held

"""Who is working, by the database's clock."""

from dataclasses import dataclass

from django.utils.translation import gettext as _

from django_queuety import db
from django_queuety.blockers import Blocked, Blocker
from django_queuety.leases import Leases
from django_queuety.models import Step, Worker


def now_us() -> int:
    [(now,)] = db.borrow().query("SELECT NOW_US")
    return int(now)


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


def describe_blocker(blocker: Blocker) -> str:
    if blocker.blocks == Blocked.LOOP:
        sentence = _(
            "Branch %(index)s of “%(step_name)s” in run %(run_id)s blocks its event loop: %(handler)s does not await."
        )
    elif blocker.certain:
        sentence = _(
            "Branch %(index)s of “%(step_name)s” in run %(run_id)s stalls its process: %(handler)s holds the GIL."
        )
    else:
        sentence = _(
            "Branch %(index)s of “%(step_name)s” in run %(run_id)s is in a stalled process: "
            "%(handler)s or a job beside it holds the GIL."
        )
    return sentence % blocker._asdict()

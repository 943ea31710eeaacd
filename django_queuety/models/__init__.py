"""The tables. Only `django_queuety.engine` and `django_queuety.store` write them."""

from django_queuety import db
from django_queuety.models.inbox import Event, InboxEntry
from django_queuety.models.job import Attempt, Job
from django_queuety.models.step import Approval, Step
from django_queuety.models.tombstone import Tombstone
from django_queuety.models.worker import RateLimit, Worker
from django_queuety.models.workflow import Workflow

__all__ = ["Approval", "Attempt", "Event", "InboxEntry", "Job", "RateLimit", "Step", "Tombstone", "Worker", "Workflow"]

db.route_as(Workflow)

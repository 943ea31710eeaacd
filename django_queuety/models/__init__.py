"""The tables. Only `django_queuety.engine` writes them."""

from django_queuety.models.job import Attempt, Job
from django_queuety.models.step import Step
from django_queuety.models.worker import RateLimit, Worker
from django_queuety.models.workflow import Workflow

__all__ = ["Attempt", "Job", "RateLimit", "Step", "Worker", "Workflow"]

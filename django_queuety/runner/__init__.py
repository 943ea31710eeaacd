"""The only code that calls a handler. Workers and `testing.drain` both run jobs through it."""

from django_queuety.runner.job import Lease, RunningJob
from django_queuety.runner.run import arun, run
from django_queuety.runner.work import Work

__all__ = ["Lease", "RunningJob", "Work", "arun", "run"]

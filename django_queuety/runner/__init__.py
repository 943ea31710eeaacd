"""The only code that calls a handler. Workers and `testing.drain` both run jobs through it."""

from django_queuety.runner.job import HeldLease, RunningJob
from django_queuety.runner.run import arun, run
from django_queuety.runner.work import Work

__all__ = ["HeldLease", "RunningJob", "Work", "arun", "run"]

"""The app's tables, for use in SQL."""

from django_queuety.db.table import Table
from django_queuety.models import Attempt, Job, RateLimit, Step, Worker, Workflow

RUNS = Table(Workflow)
STEPS = Table(Step)
JOBS = Table(Job)
ATTEMPTS = Table(Attempt)
WORKERS = Table(Worker)
RATES = Table(RateLimit)

# The join does not say "=". That would let PostgreSQL walk a whole index while the table is small, and keep the plan.
STEPS_WITH_RUNS = f"{STEPS} s JOIN {RUNS} w ON w.id BETWEEN s.workflow_id AND s.workflow_id"

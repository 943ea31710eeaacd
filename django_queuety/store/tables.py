"""The app's tables, for use in SQL."""

from django_queuety.db.table import Table
from django_queuety.models import Attempt, Event, InboxEntry, Job, RateLimit, Step, Worker, Workflow

RUNS = Table(Workflow)
STEPS = Table(Step)
JOBS = Table(Job)
ATTEMPTS = Table(Attempt)
WORKERS = Table(Worker)
RATES = Table(RateLimit)
INBOX = Table(InboxEntry)
EVENTS = Table(Event)

# While a table is small, PostgreSQL likes to walk a whole index of it, and keeps that plan as the table grows.
# It cannot here, because the join does not say "=" and reads a column that is in no index.
STEPS_WITH_RUNS = f"{STEPS} s JOIN {RUNS} w ON w.id BETWEEN s.workflow_id AND s.workflow_id AND w.step_count > 0"

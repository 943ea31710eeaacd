"""What follows a `def` handler or a receiver that has used the database."""

from django_queuety.runner.connections import JobConnections, left_open
from django_queuety.runner.job import RunningJob


def end_sync_calls(job: RunningJob) -> None:
    """Code under `asyncio.run()` makes its queries in other threads. Take back the connections that it used there."""
    if job.sync_calls:
        if ending := job.sync_calls.end():
            ending.result()
        job.sync_calls = None


def require_commit(job: RunningJob, own: JobConnections) -> None:
    """Raise if the code that has just returned has left a transaction open."""
    end_sync_calls(job)
    if alias := job.left_open or own.unfinished():
        raise left_open(alias)


def clean_up(job: RunningJob, own: JobConnections) -> None:
    end_sync_calls(job)
    job.left_open = None
    own.end()

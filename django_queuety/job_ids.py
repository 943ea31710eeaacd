"""A job's id is its step's id times STRIDE, plus its index.

So the primary key alone keeps each index unique, a step's jobs are one range of it, and the engine never has to ask
the database for a job's id. Adding an index to `first_of(step_id)` gives that branch's id.
"""

STRIDE = 100_000_000


def first_of(step_id: int) -> int:
    return step_id * STRIDE


def last_of(step_id: int) -> int:
    return first_of(step_id + 1) - 1


def step_of(job_id: int) -> int:
    return job_id // STRIDE


def index_of(job_id: int) -> int:
    return job_id % STRIDE


def first_of_sql(step_id: str) -> str:
    """`first_of`, for a column or a parameter."""
    return f"({step_id} * {STRIDE})"

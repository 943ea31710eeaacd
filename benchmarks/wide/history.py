"""Tables full of finished work: some runs go through the real engine, and SQL copies their rows."""

from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.models import Max, Model

from benchmarks.measure import check
from benchmarks.site import flows
from benchmarks.wide import handlers
from benchmarks.wide.probes import warm_workers
from django_queuety.job_ids import STRIDE
from django_queuety.models import Attempt, Job, Step, Workflow


def _last_id(model: type[Model]) -> int:
    return int(model._base_manager.aggregate(last=Max("id"))["last"] or 0)


def _copy_rows(copies: int) -> None:
    runs, steps = _last_id(Workflow), _last_id(Step)
    jobs = steps * STRIDE
    shifts: dict[type[Model], dict[str, int]] = {
        Workflow: {"id": runs},
        Step: {"id": steps, "workflow_id": runs},
        Job: {"id": jobs, "step_id": steps},
        Attempt: {"id": _last_id(Attempt), "step_id": steps, "job_id": jobs},
    }
    quote = connection.ops.quote_name
    with transaction.atomic(), connection.cursor() as cursor:
        for model, shift in shifts.items():
            columns = [str(field.column) for field in model._meta.concrete_fields]
            values = [quote(name) + (f" + copy * {shift[name]}" if name in shift else "") for name in columns]
            table = quote(model._meta.db_table)
            cursor.execute(
                f"""
                WITH RECURSIVE copies (copy) AS (
                    SELECT CAST(1 AS bigint) UNION ALL SELECT copy + 1 FROM copies WHERE copy < {copies}
                )
                INSERT INTO {table} ({", ".join(map(quote, columns))})
                SELECT {", ".join(values)} FROM copies CROSS JOIN {table}
                """
            )
        for statement in connection.ops.sequence_reset_sql(no_style(), list(shifts)):
            cursor.execute(statement)


def fill(runs: int) -> None:
    """Grow the tables to at least this many runs of 10 branches, of which some have failed."""
    with warm_workers():
        flows.finish(flows.start(handlers.FRAGILE, 10, every=5), "failed")
    seeds, jobs = Workflow.objects.count(), Job.objects.count()
    copies = max(1, runs // seeds)
    _copy_rows(copies)
    check("The jobs after copying", Job.objects.count(), jobs * (copies + 1))


def vacuum() -> None:
    """Do now what autovacuum would otherwise do in the middle of a measurement."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("VACUUM ANALYZE")


def describe() -> str:
    return f"{Workflow.objects.count():,} runs and {Job.objects.count():,} jobs"

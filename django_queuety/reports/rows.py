"""The rows that reports start from, without their large columns."""

from collections.abc import Collection

from django.db.models import Q, QuerySet

from django_queuety.models import Step, Workflow


def light_runs() -> QuerySet[Workflow]:
    """Runs without their state, which may be very large."""
    return Workflow.objects.defer("stored_state")


def current_steps(runs: Collection[Workflow]) -> dict[int, Step]:
    """By run id, the step that each is at or ended on."""
    pairs = Q(pk__in=[])
    for number in {run.current_number for run in runs}:
        pairs |= Q(number=number, workflow__in=[run.pk for run in runs if run.current_number == number])
    return {step.workflow_id: step for step in Step.every.filter(pairs).defer("argument")}

"""A summary of each step, for any number of steps at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from django.db.models import OuterRef, QuerySet, Subquery

from django_queuety import completion, kinds
from django_queuety.definition.plan import StepPlan
from django_queuety.models import Job, Step, Workflow
from django_queuety.reports import previews
from django_queuety.reports.branches import is_undo
from django_queuety.reports.children import Child, children_of
from django_queuety.reports.decisions import Decided, decisions
from django_queuety.reports.pace import Pace, elapsed_us, pace_of, paces
from django_queuety.reports.previews import Preview
from django_queuety.reports.reasons import Reason, why_waiting
from django_queuety.reports.workers import Fleet
from django_queuety.vocabulary import ForEachMode, RunStatus, StepStatus

FAN_OUTS = tuple(kind.name for kind in kinds.every() if kind.fans_out)
_INTERNAL = tuple(kind.name for kind in kinds.every() if kind.is_internal)
_WINNER_SHOWN = 600


@dataclass(frozen=True)
class Winner:
    job_id: int
    index: int
    item: Preview | None  # None unless users' data was asked for.
    output: Preview | None


@dataclass(frozen=True)
class StepSummary:
    step: Step
    plan: StepPlan
    elapsed_us: int
    pace: Pace | None
    winner: Winner | None
    reason: Reason | None
    children: list[Child]
    decision: Decided | None

    @property
    def is_fan_out(self) -> bool:
        return self.step.kind in FAN_OUTS

    @property
    def tolerated(self) -> int:
        return completion.tolerated(self.plan.options.max_failures, self.step.total)


def is_race(step: Step) -> bool:
    """Whether winning means anything. In mode `all`, the winner is only the first success."""
    return step.mode != ForEachMode.ALL


def summarise(run: Workflow, steps: Sequence[Step], fleet: Fleet, *, with_data: bool) -> list[StepSummary]:
    """`steps` are rows of `run`, of any kind."""
    winners, summaries, now = _winners(steps, with_data), [], fleet.now_us
    held = StepStatus.RUNNING if run.status == RunStatus.PAUSED else None
    rates = paces([step for step in steps if step.kind in FAN_OUTS and step.status != held], now)
    children, decided = children_of(steps, fleet), decisions(steps, with_data=with_data)
    for step in steps:
        plan = run.plan_of(step)
        pace = pace_of(step, plan, rates[step.pk]) if step.pk in rates else None
        reason = why_waiting(run, step, fleet)
        winner, below = winners.get(step.pk), children.get(step.pk, [])
        summaries.append(
            StepSummary(step, plan, elapsed_us(step, now), pace, winner, reason, below, decided.get(step.pk))
        )
    return summaries


def _winners(steps: Sequence[Step], with_data: bool) -> dict[int, Winner]:
    won = {
        step.job_id(step.winner_index): (step, step.winner_index)
        for step in steps
        if step.kind in FAN_OUTS and step.winner_index is not None and not is_undo(step)
    }
    winners = {step.pk: Winner(job_id, index, None, None) for job_id, (step, index) in won.items()}
    if with_data:
        columns = (previews.head(column, _WINNER_SHOWN) for column in ("stored_item", "stored_output"))
        for job_id, item, output in Job.objects.filter(pk__in=won).values_list("id", *columns):
            step, index = won[job_id]
            winners[step.pk] = Winner(job_id, index, *branch_previews(step, item, output, _WINNER_SHOWN))
    return winners


def branch_previews(step: Step, item: str, output: str | None, limit: int) -> tuple[Preview | None, Preview | None]:
    """Of a job's item and its output, where it has them. The two texts come from `previews.head`."""
    if is_undo(step):  # Its item is only the index that it undoes, and it has no output.
        return None, None
    kind = kinds.named(step.kind)
    is_state = kind.output is not kinds.Output.VALUE
    return (
        previews.preview(item, limit) if kind.has_items else None,
        None if output is None else previews.output_preview(output, limit, is_state=is_state),
    )


def shown_steps() -> QuerySet[Step]:
    """The rows that belong on a run's page: all but the app's own bookkeeping."""
    return Step.every.exclude(kind__in=_INTERNAL)


def latest_fan_outs(runs: Collection[Workflow]) -> dict[int, Step]:
    """By run id, the last `for_each` or `parallel` that each has visited."""
    latest = Step.objects.filter(workflow=OuterRef("pk"), kind__in=FAN_OUTS).order_by("-number").values("pk")[:1]
    ids = Workflow.objects.filter(pk__in=[run.pk for run in runs]).values_list(Subquery(latest))
    return {step.workflow_id: step for step in Step.every.filter(pk__in=ids).defer("argument")}

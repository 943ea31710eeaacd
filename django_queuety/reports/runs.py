"""Everything that is said about one run."""

from dataclasses import dataclass

from django_queuety import db, kinds
from django_queuety.models import Workflow
from django_queuety.reports.failures import FailureGroup, failure_groups
from django_queuety.reports.reasons import Reason
from django_queuety.reports.retries import RetryPreview, retry_preview
from django_queuety.reports.steps import StepSummary, shown_steps, summarise
from django_queuety.reports.undos import UndoReport, undo_report
from django_queuety.reports.waits import Awaited, awaited
from django_queuety.reports.workers import live_fleet
from django_queuety.store.tables import RUNS
from django_queuety.vocabulary import UndoStatus

MOST_STEPS = 20

# It hops through the index from one name to the next, where DISTINCT would read every run.
_NAMES = (
    f"WITH RECURSIVE names (name) AS (SELECT min(name) FROM {RUNS} UNION ALL"
    f" SELECT (SELECT min(w.name) FROM {RUNS} w WHERE w.name > names.name) FROM names WHERE name IS NOT NULL)"
    " SELECT name FROM names WHERE name IS NOT NULL LIMIT :most"
)


@dataclass(frozen=True)
class RunReport:
    run: Workflow
    now_us: int
    steps: list[StepSummary]  # The latest, oldest first, with reducers, undos and `on_failure` jobs.
    current: StepSummary
    failures: list[FailureGroup]  # Those of unfinished undos first, and then the current step's.
    retry: RetryPreview | None
    undo: UndoReport | None

    @property
    def wait(self) -> Awaited | None:
        return awaited(self.current.step, self.current.plan, self.now_us)

    @property
    def is_moving(self) -> bool:
        """Whether the run or its undoing has yet to end."""
        return self.run.is_live or self.run.undo_status == UndoStatus.RUNNING

    @property
    def reason(self) -> Reason | None:
        return self.current.reason

    @property
    def earlier_visits(self) -> int:
        """Visits that are left out of `steps`."""
        return self.run.visits - sum(one.plan.kind.role is kinds.Role.VISIT for one in self.steps)


def workflow_names(most: int) -> list[str]:
    return [name for (name,) in db.borrow().query(_NAMES, most=most)]


def run_report(run: Workflow, *, with_data: bool = True, most_steps: int = MOST_STEPS) -> RunReport:
    """`with_data` adds winners' values and who decided what. Raises `Workflow.DoesNotExist` if the run is gone."""
    # No later rows than the run as it was read knows of, so that the report is of one moment.
    rows = shown_steps().filter(workflow=run, number__lt=run.step_count).defer("argument")
    steps = list(rows.order_by("-number")[:most_steps])[::-1]
    if steps and steps[0].number > run.current_number:  # Many retries, each with its `on_failure` job.
        steps[:1] = rows.filter(number=run.current_number)
    fleet, undo = live_fleet(), undo_report(run)
    undos = undo.unfinished if undo else []
    summaries = summarise(run, steps, fleet, with_data=with_data)
    for current in summaries:
        if current.step.number == run.current_number:
            groups = failure_groups(dict.fromkeys([*undos, current.step, *reversed(steps)]))
            retry = retry_preview(run, current.step, undos)
            return RunReport(run, fleet.now_us, summaries, current, groups, retry, undo)
    raise Workflow.why_missing(run.pk)

"""What `retry_workflow` would run and keep."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.db.models import Q
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_queuety import completion, db, kinds
from django_queuety.models import Job, Step, Workflow
from django_queuety.reports.branches import has_children
from django_queuety.reports.wording import number
from django_queuety.store.lineage import is_left_behind
from django_queuety.vocabulary import LIVE, RETRYABLE, Hold, RunStatus, StepStatus


@dataclass(frozen=True)
class RetryPreview:
    summary: str = ""  # Follows "Retrying": "runs 3 failed and 7 missing branches, keeps 90 results".
    obstacle: str = ""  # Why it would be refused, or empty. It quotes no user's data.
    goes_forwards: bool = False  # The run itself would go on, and not only its undos.
    reaches_children: bool = False
    root_id: int | None = None  # For a child, the run to retry instead.


def retry_preview(run: Workflow, step: Step, undos: Sequence[Step]) -> RetryPreview | None:
    """`step` is the run's current step, and `undos` are its unfinished ones. None unless it or an undo has failed."""
    failed_undos = [undo for undo in undos if undo.status == StepStatus.FAILED]
    if run.status not in RETRYABLE and not failed_undos:
        return None
    if run.hold == Hold.DELETION:
        return RetryPreview(obstacle=_("It is partly deleted. Delete it again, or run prune, to finish that."))
    if run.plan_of(step).unreadable:
        return RetryPreview(obstacle=_("Its stored definition cannot be read. Dispatch a new run."))
    dead_end = _dead_end(run, step)
    if run.status not in RETRYABLE or dead_end:
        if failed_undos:
            summary = _("%s, then goes on undoing") if run.is_undone else _("%s, and nothing else")
            return RetryPreview(summary % _undo_summary(failed_undos), root_id=run.root_id)
        return RetryPreview(obstacle=dead_end, root_id=run.root_id)
    summary = ", ".join(filter(None, [_undo_summary(failed_undos), _summary(run, step)]))
    return RetryPreview(summary, _key_holder(run), goes_forwards=True, reaches_children=has_children(step))


def _undo_summary(steps: list[Step]) -> str:
    parts = []
    if own := sum(step.failed + step.waiting for step in steps if not has_children(step)):
        parts.append(ngettext("runs %s failed undo again", "runs %s failed undos again", own) % number(own))
    if below := sum(step.failed + step.waiting for step in steps if has_children(step)):
        text = ngettext(
            "runs the failed undos of %s child run again", "runs the failed undos of %s child runs again", below
        )
        parts.append(text % number(below))
    return ", ".join(parts)


def _summary(run: Workflow, step: Step) -> str:
    kind, kept = kinds.named(step.kind), step.succeeded
    if kind.role is kinds.Role.SEQUEL:
        kept = Step.objects.filter(workflow=run, visit=step.visit).values_list("succeeded", flat=True).first() or 0
    keeps = ngettext("keeps %s result", "keeps %s results", kept) % number(kept)
    if has_children(step):
        return _children_summary(step, keeps if kind.fans_out else _("keeps the state"))
    if not kind.fans_out:
        return kind.describe_retry(step, keeps)
    values = {"failed": number(step.failed), "missing": number(step.waiting), "keeps": keeps}
    if step.waiting:
        return _("runs %(failed)s failed and %(missing)s missing branches, %(keeps)s") % values
    one_or_more = ngettext(
        "runs %(failed)s failed branch, %(keeps)s", "runs %(failed)s failed branches, %(keeps)s", step.failed
    )
    return one_or_more % values


def _children_summary(step: Step, keeps: str) -> str:
    replaced = _count_replaced(step)
    resumed = max(0, step.failed - replaced)  # More may have failed since the step was read.
    replaces = ngettext(
        "replaces %s cancelled or undone child run with a new one",
        "replaces %s cancelled or undone child runs with new ones",
        replaced,
    )
    parts = [
        (resumed, ngettext("resumes %s failed child run", "resumes %s failed child runs", resumed)),
        (replaced, replaces),
        (step.running, ngettext("releases %s held child run", "releases %s held child runs", step.running)),
        (step.waiting, ngettext("starts %s missing child run", "starts %s missing child runs", step.waiting)),
    ]
    return ", ".join([*(text % number(count) for count, text in parts if count), keeps])


def _count_replaced(step: Step) -> int:
    """The failed branches whose children cannot go on, so that new ones start from the first step."""
    if not step.failed:
        return 0
    failed = Job.objects.filter(cause__isnull=False, id__range=step.job_ids).values("id")
    is_spent = Q(status=RunStatus.CANCELLED) | Q(undo_number__isnull=False)
    return Workflow.objects.filter(is_spent, parent_job_id__in=failed).count()


def _dead_end(run: Workflow, step: Step) -> str:
    """Why a retry can never take this run forwards."""
    if run.root_id is not None and is_left_behind(db.borrow(), run.pk):
        why = _("It is a child run, and nothing will retry it: run %s no longer waits for it.") % run.root_id
        return f"{why} {_('Cancelling it undoes its work.')}" if run.plan.has_undo and not run.is_undone else why
    if run.root_id is not None:
        return _("It is a child run. Retry run %s, at the top of its tree, which retries its children.") % run.root_id
    if run.is_undone:
        return _("Its steps are undone when it fails, so it cannot be retried. Dispatch a new run.")
    if not completion.can_retry(step.status, step.total, run.plan_of(step).needed):
        return _("No job could help, because the run did not fail in one. Dispatch a new run.")
    return ""


def _key_holder(run: Workflow) -> str:
    if run.unique_key is not None:
        holders = Workflow.objects.filter(name=run.name, unique_key=run.unique_key, status__in=LIVE)
        for holder in holders.values_list("pk", flat=True):
            return _("Run %s is live and holds the same unique_key.") % holder
    return ""

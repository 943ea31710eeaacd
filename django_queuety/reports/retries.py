"""What `retry_workflow` would run and keep."""

from dataclasses import dataclass

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_queuety import completion, kinds
from django_queuety.models import Step, Workflow
from django_queuety.reports.wording import number
from django_queuety.vocabulary import LIVE, RETRYABLE


@dataclass(frozen=True)
class RetryPreview:
    failed: int
    missing: int  # Never started, or stopped between attempts.
    kept: int
    running: int  # Not started twice.
    summary: str  # Follows "Retrying": "runs 3 failed and 7 missing branches, keeps 90 results".
    obstacle: str  # Why it would be refused, or empty. It quotes no user's data.


def retry_preview(run: Workflow, step: Step) -> RetryPreview | None:
    """`step` is the run's current step. None unless the run has failed."""
    if run.status not in RETRYABLE:
        return None
    kept = step.succeeded
    if kinds.named(step.kind).role is kinds.Role.SEQUEL:
        kept = Step.objects.filter(workflow=run, visit=step.visit).values_list("succeeded", flat=True).first() or 0
    return RetryPreview(step.failed, step.waiting, kept, step.running, _summary(step, kept), _obstacle(run, step))


def _summary(step: Step, kept: int) -> str:
    keeps = ngettext("keeps %s result", "keeps %s results", kept) % number(kept)
    if not (kind := kinds.named(step.kind)).fans_out:
        return kind.describe_retry(step, keeps)
    values = {"failed": number(step.failed), "missing": number(step.waiting), "keeps": keeps}
    if step.waiting:
        return _("runs %(failed)s failed and %(missing)s missing branches, %(keeps)s") % values
    one_or_more = ngettext(
        "runs %(failed)s failed branch, %(keeps)s", "runs %(failed)s failed branches, %(keeps)s", step.failed
    )
    return one_or_more % values


def _obstacle(run: Workflow, step: Step) -> str:
    if (plan := run.plan_of(step)).unreadable:
        return _("Its stored definition cannot be read. Dispatch a new run.")
    if not completion.can_retry(step.status, step.total, plan.needed):
        return _("No job could help, because the run did not fail in one. Dispatch a new run.")
    if run.unique_key is not None:
        holders = Workflow.objects.filter(name=run.name, unique_key=run.unique_key, status__in=LIVE)
        for holder in holders.values_list("pk", flat=True):
            return _("Run %s is live and holds the same unique_key.") % holder
    return ""

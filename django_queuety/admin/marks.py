"""Small pieces of HTML. Sizes are SVG attributes, so that no page needs an inline style."""

from collections.abc import Mapping

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from django_queuety.admin.viewer import Viewer
from django_queuety.models import Step, Workflow
from django_queuety.reports import wording
from django_queuety.reports.branches import counts, is_wait, shown_status
from django_queuety.vocabulary import Hold, JobStatus, StepStatus, UndoStatus

_THINNEST = 0.01  # One failure among a million branches must still show.


def badge(status: str, label: object) -> SafeString:
    return format_html('<span class="q-badge q-{}">{}</span>', status, label)


def run_badges(run: Workflow) -> SafeString:
    """Its status and, if it has one, that of its undoing."""
    status = badge(run.status, _("held") if run.hold == Hold.PARENT else run.get_status_display())
    if run.undo_status is None:
        return status
    tone = JobStatus.CANCELLED.value if run.undo_status == UndoStatus.DONE else run.undo_status
    return format_html("{} {}", status, badge(tone, _("undo %s") % run.get_undo_status_display()))


def step_badge(step: Step) -> SafeString:
    if is_wait(step) and step.status == StepStatus.RUNNING:
        return badge(*shown_status(step, JobStatus.RUNNING))
    return badge(step.status, step.get_status_display())


def link(url: str, text: object) -> SafeString:
    return format_html('<a href="{}">{}</a>', url, text) if url else format_html("{}", text)


def code(text: object) -> SafeString:
    return format_html("<code>{}</code>", text)


def ago(epoch_us: int, text: str) -> SafeString:
    return format_html('<span title="{}">{}</span>', wording.moment(epoch_us), text)


def branch_counts(step: Step) -> dict[JobStatus, int]:
    """Every branch, whether or not it has a row, under its status."""
    shown = counts(step)
    stopped = step.total - step.succeeded - step.failed - step.running - step.waiting
    return {
        JobStatus.SUCCEEDED: step.succeeded,
        JobStatus.FAILED: step.failed,
        JobStatus.CANCELLED if step.status == StepStatus.CANCELLED else JobStatus.SUPERSEDED: stopped,
        JobStatus.RUNNING: shown.running,
        JobStatus.PENDING: shown.waiting,
    }


def branch_tones(step: Step) -> dict[str, int]:
    """For a bar: the branches under the status that they are drawn in."""
    present = ((*shown_status(step, status), count) for status, count in branch_counts(step).items() if count)
    return {tone: count for tone, _label, count in present}


def outcomes(viewer: Viewer, step: Step) -> list[str]:
    """How many of its jobs succeeded, and a link to any that failed."""
    found = [_("%s succeeded") % wording.number(step.succeeded)]
    if step.failed:
        url = viewer.jobs(step=step.pk, status=JobStatus.FAILED.value)
        found.append(link(url, format_html('<b class="q-error">{}</b>', _("%s failed") % wording.number(step.failed))))
    return found


def gauge(amounts: Mapping[str, int], label: str) -> SafeString:
    return format_html('<span class="q-gauge">{}<small>{}</small></span>', bar(amounts), label)


def bar(amounts: Mapping[str, int]) -> SafeString:
    present = {status: count for status, count in amounts.items() if count}
    weights = {status: max(count / sum(present.values()), _THINNEST) for status, count in present.items()}
    segments, left = [], 0.0
    for status, weight in weights.items():
        width = 100 * weight / sum(weights.values())
        segments.append((status, f"{left:.2f}", f"{width:.2f}"))
        left += width
    rectangles = format_html_join("", '<rect class="q-{}" x="{}%" width="{}%" height="100%"/>', segments)
    # Screen readers skip it, because its numbers are always beside it.
    return format_html('<svg class="q-bar" aria-hidden="true">{}</svg>', rectangles)

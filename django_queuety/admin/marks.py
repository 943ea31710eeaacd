"""Small pieces of HTML. Sizes are SVG attributes, so that no page needs an inline style."""

from collections.abc import Mapping

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from django_queuety.admin.viewer import Viewer
from django_queuety.models import Step
from django_queuety.reports import wording
from django_queuety.vocabulary import JobStatus, StepStatus

_THINNEST = 0.01  # One failure among a million branches must still show.


def badge(status: str, label: object) -> SafeString:
    return format_html('<span class="q-badge q-{}">{}</span>', status, label)


def link(url: str, text: object) -> SafeString:
    return format_html('<a href="{}">{}</a>', url, text) if url else format_html("{}", text)


def code(text: object) -> SafeString:
    return format_html("<code>{}</code>", text)


def ago(epoch_us: int, text: str) -> SafeString:
    return format_html('<span title="{}">{}</span>', wording.moment(epoch_us), text)


def branch_counts(step: Step) -> dict[JobStatus, int]:
    """Every branch, whether or not it has a row, under its status."""
    stopped = step.total - step.succeeded - step.failed - step.running - step.waiting
    return {
        JobStatus.SUCCEEDED: step.succeeded,
        JobStatus.FAILED: step.failed,
        JobStatus.CANCELLED if step.status == StepStatus.CANCELLED else JobStatus.SUPERSEDED: stopped,
        JobStatus.RUNNING: step.running,
        JobStatus.PENDING: step.waiting,
    }


def outcomes(viewer: Viewer, step: Step) -> list[str]:
    """How many of its jobs succeeded, and a link to any that failed."""
    found = [_("%s succeeded") % wording.number(step.succeeded)]
    if step.failed:
        url = viewer.jobs(step=step.pk, status=JobStatus.FAILED.value)
        found.append(link(url, format_html('<b class="q-error">{}</b>', _("%s failed") % wording.number(step.failed))))
    return found


def gauge(counts: Mapping[JobStatus, int], label: str) -> SafeString:
    return format_html('<span class="q-gauge">{}<small>{}</small></span>', bar(counts), label)


def bar(counts: Mapping[JobStatus, int]) -> SafeString:
    present = {status: count for status, count in counts.items() if count}
    weights = {status: max(count / sum(present.values()), _THINNEST) for status, count in present.items()}
    segments, left = [], 0.0
    for status, weight in weights.items():
        width = 100 * weight / sum(weights.values())
        segments.append((status.value, f"{left:.2f}", f"{width:.2f}"))
        left += width
    rectangles = format_html_join("", '<rect class="q-{}" x="{}%" width="{}%" height="100%"/>', segments)
    # Screen readers skip it, because its numbers are always beside it.
    return format_html('<svg class="q-bar" aria-hidden="true">{}</svg>', rectangles)

"""What was decided at the approvals that have ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.utils.translation import gettext as _

from django_queuety import job_ids
from django_queuety.kinds.approval import APPROVAL
from django_queuety.models import Job, Step
from django_queuety.reports import previews
from django_queuety.text import printable


@dataclass(frozen=True)
class Decided:
    name: str  # The step's.
    approved: bool
    # These are users' data, and are left empty unless that was asked for.
    by: str | None = None
    comment: str = ""

    @property
    def sentence(self) -> str:
        values = {"name": self.name, "by": printable(self.by or "")}
        if self.approved:
            return (_("“%(name)s” was approved by %(by)s.") if self.by else _("“%(name)s” was approved.")) % values
        return (_("“%(name)s” was rejected by %(by)s.") if self.by else _("“%(name)s” was rejected.")) % values


def decisions(steps: Sequence[Step], *, with_data: bool) -> dict[int, Decided]:
    """By step id. They are read from the steps' jobs, because the state holds only the latest visit's."""
    ended = {step.job_id(0): step for step in steps if step.kind == APPROVAL.name and step.succeeded}
    outputs = Job.objects.filter(pk__in=ended).values_list("id", previews.head("stored_output", previews.BLOCK))
    found = {}
    for job_id, text in outputs:
        name = ended[job_id].name
        result = previews.output_preview(text or "", previews.BLOCK, is_state=True).value.get(name)
        if isinstance(result, dict):  # A timeout leaves None.
            data = (result["by"] and str(result["by"]), str(result.get("comment", ""))) if with_data else (None, "")
            found[job_ids.step_of(job_id)] = Decided(name, result["approved"], *data)
    return found

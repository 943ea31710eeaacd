"""How far a run's undoing has come."""

from dataclasses import dataclass

from django.db.models import Sum
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_queuety.models import Step, Workflow
from django_queuety.reports.branches import UNDOS
from django_queuety.reports.wording import number
from django_queuety.vocabulary import RunStatus, UndoMark, UndoStatus

_MOST_UNFINISHED = 200


@dataclass(frozen=True)
class UndoReport:
    status: str
    whole: bool  # False if only the losers of a race are undone.
    # These count the undos that have been set up so far. Undoing a child run counts as one.
    total: int
    succeeded: int
    failed: int
    visits_left: int  # Those whose undos have yet to be set up.
    unfinished: list[Step]

    @property
    def sentence(self) -> str:
        return " ".join(filter(None, [self._standing(), self._progress(), self._rest()]))

    def _standing(self) -> str:
        if self.status == UndoStatus.FAILED:
            return _("The run is only partly undone.") if self.whole else _("Not every loser of a race is undone.")
        if self.status == UndoStatus.DONE:
            if not self.total:
                return _("There was nothing to undo.")
            return _("The run has been undone.") if self.whole else _("The losers of a race have been undone.")
        sentence = _("The run is being undone, newest step first.")
        if not self.whole:
            sentence = _("The losers of a race are being undone.")
        return sentence if self.unfinished else f"{sentence} {_('That waits for handlers which have yet to end.')}"

    def _progress(self) -> str:
        if not self.total:
            return ""
        values = {"done": number(self.succeeded), "total": number(self.total), "failed": number(self.failed)}
        if self.failed:
            return _("Undos: %(done)s of %(total)s succeeded, %(failed)s failed.") % values
        return _("Undos: %(done)s of %(total)s succeeded.") % values

    def _rest(self) -> str:
        if not self.visits_left:
            return ""
        text = ngettext("%s more step has yet to be undone.", "%s more steps have yet to be undone.", self.visits_left)
        return text % number(self.visits_left)


def unfinished_undos(run: Workflow) -> list[Step]:
    """Its undo steps that are running or have failed."""
    if run.undo_status in (None, UndoStatus.DONE):
        return []
    steps = Step.every.filter(workflow=run, undo_mark=UndoMark.ACTIVE.value).defer("argument")
    return list(steps.order_by("number")[:_MOST_UNFINISHED])


def has_undos_in_reserve(run: Workflow) -> bool:
    """Whether it has failed after reaching a step with an undo, which only a cancel would now run."""
    if run.status != RunStatus.FAILED or run.is_undone:
        return False
    positions = [position for position, plan in enumerate(run.plan.steps) if plan.has_undo]
    return Step.objects.filter(workflow=run, position__in=positions, next_index__gt=0).exists()


def undo_report(run: Workflow) -> UndoReport | None:
    """None if nothing of the run has had to be undone."""
    if run.undo_status is None:
        return None
    sums = {f"all_{name}": Sum(name, default=0) for name in ("total", "succeeded", "failed")}
    total, succeeded, failed = Step.every.filter(workflow=run, kind__in=UNDOS).aggregate(**sums).values()
    return UndoReport(
        run.undo_status, run.is_undone, total, succeeded, failed, _visits_left(run), unfinished_undos(run)
    )


def _visits_left(run: Workflow) -> int:
    if run.undo_number is None or run.undo_status == UndoStatus.DONE:
        return 0
    owed = Step.objects.filter(workflow=run, undo_mark__isnull=False, number__lte=run.undo_number)
    # The step that the run ended on is marked even if it has no undo.
    return owed.filter(position__in=[position for position, plan in enumerate(run.plan.steps) if plan.undo]).count()

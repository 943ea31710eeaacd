"""A confirmation is for runs as it showed them. Its form says how each stood, and acts on no other."""

from collections.abc import Iterable

from django.http import HttpRequest
from django.utils.translation import gettext as _

from django_queuety.models import Workflow

_FIELD = "seen"
_VISIT_FIELD = "visit"


def hidden_field(runs: Iterable[Workflow]) -> tuple[str, str]:
    """One for all the runs, because Django limits a form's number of fields."""
    return _FIELD, " ".join(map(_standing, runs))


def visit_field(run: Workflow) -> tuple[str, str]:
    """For an action on the step that the run is at, which must not reach a later one."""
    return _VISIT_FIELD, str(run.visits)


def refusal(request: HttpRequest, run: Workflow) -> str:
    """A sentence if the run is not as the form saw it. A POST without the fields takes it as it is."""
    stands_as_seen = _FIELD not in request.POST or _standing(run) in request.POST[_FIELD].split()
    if stands_as_seen and request.POST.get(_VISIT_FIELD) in (None, str(run.visits)):
        return ""
    return unchanged(run, _("it has changed since you were asked. Look at it again first."))


def unchanged(run: Workflow, why: object) -> str:
    return _("Nothing was done to %(run)s: %(why)s") % {"run": run, "why": why}


def _standing(run: Workflow) -> str:
    """Progress leaves it the same. The time tells one failure from the next."""
    return f"{run.pk}/{run.status}/{run.finished_at.isoformat() if run.finished_at else ''}"

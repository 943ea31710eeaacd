"""Retry, wake, cancel, pause and resume: when each applies to a run, and what the user is told that it does."""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from django_queuety import api
from django_queuety.admin import staleness
from django_queuety.models import Workflow
from django_queuety.reports.retries import RetryPreview, retry_preview
from django_queuety.reports.rows import current_steps
from django_queuety.reports.undos import unfinished_undos
from django_queuety.reports.waits import Awaited, awaited
from django_queuety.reports.workers import now_us
from django_queuety.vocabulary import CANCELLABLE, LIVE, PAUSABLE, RESUMABLE, RETRYABLE, Hold, UndoStatus, Wait


class Situation(NamedTuple):
    """What decides whether an operation applies to a run, and what it would do."""

    run: Workflow
    retry: RetryPreview | None
    wait: Awaited | None


def situation_of(run: Workflow) -> Situation:
    step = current_steps([run]).get(run.pk)
    if step is None:  # It was deleted just now.
        return Situation(run, None, None)
    plan = run.plan_of(step)
    wait = awaited(step, plan, now_us()) if plan.kind.waits_for else None
    return Situation(run, retry_preview(run, step, unfinished_undos(run)), wait)


class Operation:
    call: Callable[[int], Workflow]
    statuses: tuple[str, ...]
    label: Any
    effect: Any  # What is true of every run.
    effect_on_some: Any = ""  # What a confirmation of many runs adds.
    logged: Any
    done: Any  # With `%s` for the run.
    is_final = False

    def takes(self) -> Q:
        """The runs of a selection that it may apply to."""
        return Q(status__in=self.statuses)

    def is_offered(self, situation: Situation) -> bool:
        return not self.refusal(situation)

    def refusal(self, situation: Situation) -> str:
        run = situation.run
        return (
            "" if run.status in self.statuses else staleness.unchanged(run, _("it is %s.") % run.get_status_display())
        )

    def question(self, situation: Situation) -> str:
        """What heads the confirmation."""
        return ""

    def details(self, situation: Situation) -> list[Any]:
        return [self.effect]

    def hidden_fields(self, run: Workflow) -> list[tuple[str, str]]:
        return [staleness.hidden_field([run])]

    def history_line(self, situation: Situation) -> str:
        return str(self.logged)


class Retry(Operation):
    call = staticmethod(api.retry_workflow)
    statuses = RETRYABLE
    label = _("Retry workflow")
    effect = _("Only failed and missing jobs run, each with a fresh budget of attempts. Deploy any fix first.")
    effect_on_some = _(
        "Failed child runs and failed undos are retried too. A run that is undone only has its undos retried."
    )
    done = _("Retried %s.")

    def takes(self) -> Q:
        return super().takes() | Q(undo_status=UndoStatus.FAILED)

    def is_offered(self, situation: Situation) -> bool:
        run, retry = situation.run, situation.retry
        return retry is not None and bool(retry.summary or (run.parent_id is None and not run.is_undone))

    def refusal(self, situation: Situation) -> str:
        run, retry = situation.run, situation.retry
        if retry is None:
            return staleness.unchanged(run, _("it is %s.") % run.get_status_display())
        return retry.obstacle and _("Run %(run)s was not retried. %(why)s") % {"run": run, "why": retry.obstacle}

    def question(self, situation: Situation) -> str:
        assert situation.retry is not None
        return _("This %s.") % situation.retry.summary

    def details(self, situation: Situation) -> list[Any]:
        run, retry = situation.run, situation.retry
        assert retry is not None
        if retry.reaches_children:
            below = _(
                "A failed child goes on where it stopped, at any depth. "
                "One that was cancelled or undone is replaced by a new one, once its undos have succeeded."
            )
            return [below, self.effect]
        if retry.goes_forwards:
            return [self.effect]
        details = [
            _("Each failed undo gets a fresh budget of attempts. Deploy any fix first."),
            _("The run stays %s.") % run.get_status_display(),
        ]
        if retry.root_id is not None:
            text = _("This is a child run, and its parent is not retried. For the whole tree, retry run %s.")
            details.append(text % retry.root_id)
        return details

    def history_line(self, situation: Situation) -> str:
        assert situation.retry is not None
        return _("Retried: %s.") % situation.retry.summary


class Cancel(Operation):
    call = staticmethod(api.cancel_workflow)
    statuses = CANCELLABLE
    label = _("Cancel workflow")
    effect = _("Running jobs are told to stop, and no more start. A cancelled run cannot be retried or resumed.")
    effect_on_some = _("Unfinished child runs are cancelled too, and steps that have an undo are undone.")
    logged = _("Cancelled.")
    done = _("Cancelled %s.")
    is_final = True

    def details(self, situation: Situation) -> list[Any]:
        return [self.effect, *cancel_consequences(situation.run)]


class Pause(Operation):
    call = staticmethod(api.pause_workflow)
    statuses = PAUSABLE
    label = _("Pause workflow")
    effect = _(
        "Running jobs finish and are recorded. No more start until the run is resumed. A deadline runs on meanwhile."
    )
    logged = _("Paused.")
    done = _("Paused %s.")

    def details(self, situation: Situation) -> list[Any]:
        details = [self.effect]
        if situation.wait:
            details.append(_("The clock of its wait runs on too."))
        if situation.run.plan.has_children:
            details.append(_("Its unfinished child runs are held too."))
        if situation.run.plan.has_undo:
            details.append(_("Undos are not paused."))
        return details


class Resume(Operation):
    call = staticmethod(api.resume_workflow)
    statuses = RESUMABLE
    label = _("Resume workflow")
    effect = _("Its waiting jobs start again.")
    logged = _("Resumed.")
    done = _("Resumed %s.")

    def refusal(self, situation: Situation) -> str:
        run = situation.run
        if run.hold == Hold.PARENT:
            return staleness.unchanged(run, _("it is held until run %s is resumed or retried.") % run.parent_id)
        return super().refusal(situation)

    def details(self, situation: Situation) -> list[Any]:
        run = situation.run
        if run.hold == Hold.BOTH:
            return [_("Its own pause ends. It stays held until run %s is resumed or retried.") % run.parent_id]
        below = [_("So do its child runs, except those that were paused by themselves.")]
        return [self.effect, *(below if run.plan.has_children else [])]


class Wake(Operation):
    call = staticmethod(api.wake_workflow)
    statuses = LIVE
    label = _("Wake workflow")
    effect = _("The sleep ends now, and the run moves on. A paused run stays paused.")
    done = _("Woke %s.")

    def refusal(self, situation: Situation) -> str:
        wait = situation.wait
        if wait and wait.what is Wait.SLEEP and wait.is_open:
            return ""
        return super().refusal(situation) or staleness.unchanged(situation.run, _("it is not asleep."))

    def question(self, situation: Situation) -> str:
        assert situation.wait is not None
        return situation.wait.describe(now_us())

    def hidden_fields(self, run: Workflow) -> list[tuple[str, str]]:
        return [*super().hidden_fields(run), staleness.visit_field(run)]

    def history_line(self, situation: Situation) -> str:
        assert situation.wait is not None
        return _("Woken from “%s”.") % situation.wait.step.name


RETRY, CANCEL, PAUSE, RESUME, WAKE = Retry(), Cancel(), Pause(), Resume(), Wake()


def cancel_consequences(run: Workflow) -> list[Any]:
    """What cancelling this run does besides ending it."""
    sentences = [
        (run.plan.has_children, _("Its unfinished child runs are cancelled too, all the way down.")),
        (run.plan.has_undo and not run.is_undone, _("The steps that have an undo are undone, newest first.")),
        (run.is_live and run.parent_id is not None, _("Its parent counts it as a failed branch.")),
    ]
    return [sentence for applies, sentence in sentences if applies]

"""The clock of `drain()`. It jumps over backoffs, delays, rates and sleeps, but brings no timeout of a wait nearer."""

from django.db.models import F, Q

from django_queuety import context
from django_queuety.db import Session
from django_queuety.models import Event, RateLimit, Step
from django_queuety.vocabulary import PARKED, StepStatus, Wait

_AWAITING_OTHERS = Q(pool=PARKED, status=StepStatus.RUNNING, waits_for__in=(Wait.EVENT, Wait.APPROVAL))


class SkippingClock:
    def __init__(self, session: Session) -> None:
        self._session = session

    def skip(self) -> bool:
        """Jump to the next moment at which something happens by itself. False if there is none."""
        steps = Step.every.filter(wake_us__isnull=False).exclude(_AWAITING_OTHERS)
        wakes = steps.order_by("wake_us").values_list("wake_us", flat=True)
        moments = [
            *wakes.exclude(waits_for=Wait.CHILDREN)[:1],
            *RateLimit.objects.filter(line_us__gt=0).order_by("line_us").values_list("line_us", flat=True)[:1],
        ]
        if not moments:
            return False
        # A parent's deadline alone is not worth a jump, since its children may be waiting for the test to send an
        # event. But no jump passes it.
        moments += wakes.filter(waits_for=Wait.CHILDREN)[:1]
        span = max(0, min(filter(None, moments)) - self._real_now() - self._session.skew_us)
        self._move_timeouts(span)
        self._session.skew_us += span
        context.skipped_us.set(self._session.skew_us)
        return True

    def go_back(self) -> None:
        """What outlasts this drain must not stay in the future."""
        if skipped := self._session.skew_us:
            RateLimit.objects.update(next_us=F("next_us") - skipped, line_us=F("line_us") - skipped)
            Event.objects.filter(read_by=None, sent_us__gt=self._real_now()).update(sent_us=self._real_now())
            self._move_timeouts(-skipped)

    def _real_now(self) -> int:
        [(now,)] = self._session.query("SELECT NOW_US")
        return int(now)

    def _move_timeouts(self, span: int) -> None:
        timed = Step.every.filter(_AWAITING_OTHERS, deadline_us__isnull=False)
        timed.update(deadline_us=F("deadline_us") + span, wake_us=F("wake_us") + span)

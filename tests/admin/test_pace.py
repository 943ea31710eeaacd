"""Throughput, with job times set by hand."""

import pytest
from django.db.models import F

from django_queuety.models import Job, Step
from django_queuety.reports.pace import paces
from django_queuety.units import SECOND
from tests.admin import flows

pytestmark = pytest.mark.django_db


def throughput(count, *, every=SECOND, idle=0, status="succeeded"):
    """Of branches that take a second each, where the last starts `idle` late, as after a retry."""
    step = flows.finished(flows.fan_out(), {"items": [0] * count}).steps.get()
    jobs = Job.objects.filter(step=step)
    jobs.update(started_us=step.started_us + (F("id") - step.job_ids[0]) * every)
    jobs.filter(index=count - 1).update(started_us=F("started_us") + idle)
    jobs.update(finished_us=F("started_us") + SECOND)
    Step.objects.filter(pk=step.pk).update(finished_us=jobs.last().finished_us)
    step.refresh_from_db()
    step.status = status
    return paces([step], step.finished_us).get(step.pk)


@pytest.mark.parametrize("status", ["succeeded", "running"])
@pytest.mark.parametrize("count", [2, 10])
def test_the_time_spent_failed_is_left_out(count, status):
    assert throughput(count, idle=30 * SECOND, status=status) == 1


def test_the_waits_of_a_rate_limit_count():
    assert throughput(10, every=11 * SECOND) == 0.1


def test_a_wide_step_has_its_average_unless_it_stood_still():
    assert throughput(250) == 1
    assert throughput(250, idle=3600 * SECOND) is None

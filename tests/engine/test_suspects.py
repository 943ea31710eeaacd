"""Telling the job that kills its worker from those that die with it."""

from django_queuety import workflow
from django_queuety.engine import suspects
from django_queuety.engine.messages import End
from django_queuety.units import SECOND
from tests.engine.driver import branch, reports_for

FLOW = workflow("suspects", backoff=[0], fail_fast=False).for_each("items", branch, "found")


def indexes(leases):
    return sorted(one.index for lease in leases for one in lease.branches)


def test_the_company_of_a_suspect_shrinks_until_it_is_alone(driver):
    worker, _ = driver(), FLOW.dispatch({"items": [0] * 40})
    leases, sizes = worker.settle(slots=40).leases, []
    for _ in range(5):
        sizes.append(len(indexes(leases)))
        worker.tick(reports_for(leases, End.ABANDONED))
        worker.session.skew_us += SECOND
        leases = worker.settle(slots=40).leases
    assert sizes[:3] == [40, 40, 32] and sizes[4] <= 8
    assert not any(lease.isolated for lease in leases)


def test_only_the_culprit_fails_within_ten_deaths_however_slow_its_neighbours(driver):
    worker, run = driver(), FLOW.dispatch({"items": [0] * 4})
    deaths = 0
    while leases := worker.settle(slots=4).leases:
        deaths += 0 in indexes(leases)
        worker.tick(reports_for(leases, End.ABANDONED if 0 in indexes(leases) else End.SUCCEEDED))
        worker.session.skew_us += SECOND
    run.refresh_from_db()
    [failure] = run.state["found"]["failures"]
    assert (failure["index"], deaths, run.state["found"]["succeeded"]) == (0, 10, 3)
    assert "10 times while this job ran" in failure["error_message"]


def test_a_suspect_holds_up_no_other_job(driver):
    worker, _ = driver(), FLOW.dispatch({"items": [0] * 2})
    for _ in range(4):
        worker.tick(reports_for(worker.settle(slots=2).leases, End.ABANDONED))
    other = FLOW.dispatch({"items": [0] * 2})
    taken = [
        lease.assignment.workflow_id == other.pk for lease in worker.settle(slots=3).leases for _ in lease.branches
    ]
    assert sorted(taken) == [False, True, True]


def test_a_worker_that_comes_back_clears_its_jobs_but_not_for_ever(driver):
    worker, run = driver(), workflow("once", max_attempts=1).for_each("items", branch).dispatch({"items": [0] * 3})
    jobs = [run.steps.get().job_id(index) for index in range(3)]
    for _ in range(100):
        [lease] = worker.tick(slots=3).leases
        worker.tick(reports_for([lease], End.ABANDONED))
        suspects.acquit(worker.session, jobs)
    [ended] = worker.tick(reports_for(worker.tick(slots=3).leases, End.ABANDONED)).ended_runs
    assert (ended.id, ended.status) == (run.pk, "failed")

"""Workers of two releases, when a handler has been renamed."""

import pytest

from django_queuety import retry_workflow
from tests.support import wait_until
from tests.workers.scenes import another_run_completes, attempts_spent, failures, fan_out, outputs, step_of

HAS_IT = "import os\n\ndef index_page(state, item, index):\n    return os.getppid()\n"
RENAMED = HAS_IT.replace("index_page", "index_document")
PATH = "deployed_handlers.index_page"


@pytest.fixture
def handler(deploy):
    deploy("old", HAS_IT)
    return deploy.load("old").index_page


@pytest.mark.parametrize("source", [RENAMED, "def broken(:\n"], ids=["renamed", "syntax error"])
def test_jobs_wait_at_no_cost_for_a_worker_that_has_the_handler(worker, deploy, handler, source):
    worker(env=deploy("new", source))
    run = fan_out([0] * 30, handler)
    assert PATH in wait_until(lambda: step_of(run).error)
    another_run_completes()
    old = worker(env=deploy("old", HAS_IT))
    assert outputs(run) == [old.pid] * 30
    assert (attempts_spent(run), step_of(run).error) == ({}, "")


def test_after_the_grace_it_fails_by_name_and_a_retry_works_once_it_is_back(worker, deploy, handler):
    new = worker(env=deploy("new", RENAMED), queuety={"IMPORT_GRACE": 0.5})
    run = fan_out([0], handler, max_attempts=5)
    assert failures(run) == {0: "ImportError"}
    assert PATH in run.error
    assert step_of(run).finished_us - step_of(run).started_us >= 500_000
    another_run_completes()
    new.stop()
    old = worker(env=deploy("old", HAS_IT))
    retry_workflow(run)
    assert outputs(run) == [old.pid]

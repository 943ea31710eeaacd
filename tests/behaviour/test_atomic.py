"""`atomic=True`: a handler's writes commit with its success, or not at all."""

import pytest
from django.db import IntegrityError, transaction

from django_queuety import PermanentError, RetryAfter, current_job, workflow
from django_queuety.models import Workflow
from tests.app.models import Account
from tests.behaviour.common import counts, errors, finished, nothing, outputs, run_items
from tests.support import wait_until
from tests.support.invariants import check_invariants


@pytest.fixture(autouse=True, params=["db", "transactional_db"])
def database(request):
    request.getfixturevalue(request.param)
    yield
    check_invariants()


def names():
    return sorted(Account.objects.values_list("name", flat=True))


@pytest.mark.parametrize(("atomic", "expected"), [(True, ["3"]), (False, ["1", "2", "3"])])
def test_only_the_successful_attempt_commits(handler, atomic, expected):
    troubles = [ValueError(), RetryAfter(1)]

    @handler
    def branch(state, item, index):
        Account.objects.create(name=3 - len(troubles))
        workflow("child").then(nothing).dispatch()
        if troubles:
            raise troubles.pop()

    assert counts(run_items([0], branch, atomic=atomic)) == ("completed", 1, 0)
    assert names() == expected
    assert Workflow.objects.filter(name="child", status="completed").count() == len(expected)


def test_an_output_that_cannot_be_stored_undoes_the_writes(handler):
    @handler
    def step(state):
        return {"account": Account.objects.create()}

    run = finished(workflow("w").then(step, atomic=True).dispatch())
    assert (errors(run), names()) == (["SerializationError"], [])


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
def test_an_attempt_that_ends_too_late_commits_nothing(handler, limit):
    @handler
    def branch(state, item, index):
        Account.objects.create()
        wait_until(lambda: current_job.cancelled)

    run = run_items([0], branch, atomic=True, max_attempts=1, **{limit: 0.1})
    assert (counts(run), names()) == (("failed", 0, 1), [])


def test_only_the_winners_commit(handler):
    @handler
    def branch(state, item, index):
        Account.objects.create(name=item)
        if item == "b":
            raise PermanentError
        return item

    run = run_items(list("abcde"), branch, atomic=True, mode="quorum", quorum=2)
    assert names() == outputs(run.state["out"]) == ["a", "c"]


def test_an_on_commit_error_does_not_undo_the_success(handler, caplog):
    @handler
    def branch(state, item, index):
        Account.objects.create(name="kept")
        transaction.on_commit(lambda: 1 / 0)

    run = run_items([0], branch, atomic=True)
    assert (run.status, errors(run), names()) == ("completed", [], ["kept"])
    assert "ZeroDivisionError" in caplog.text


def test_a_swallowed_database_error_is_no_success(handler):
    @handler
    def branch(state, item, index):
        account = Account.objects.create()
        with pytest.raises(IntegrityError):
            Account.objects.create(pk=account.pk)

    run = run_items([0], branch, atomic=True, max_attempts=1)
    assert (errors(run), names()) == (["TransactionManagementError"], [])


def test_every_kind_of_job_can_be_atomic(handler):
    def write(name):
        Account.objects.create(name=name)
        if current_job.attempt == 1:
            raise ValueError

    @handler
    def step(state):
        write(current_job.step)

    @handler
    def branch(state, item, index):
        write("branch")

    @handler
    def reducer(state, for_each):
        write("reducer")

    @handler
    def clean_up(state, error):
        write("on_failure")

    flow = workflow("w", atomic=True).then(step, "then").parallel([step, step], "parallel")
    flow = flow.for_each("items", branch, reducer_class=reducer).for_each("missing", branch).on_failure(clean_up)
    assert finished(flow.dispatch({"items": [0]})).status == "failed"
    assert names() == ["branch", "on_failure", "parallel", "parallel", "reducer", "then"]

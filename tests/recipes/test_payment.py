import hmac
import json
import threading

import pytest

from django_queuety import cancel_workflow
from django_queuety.testing import drain
from tests.support.waiting import PATIENCE

PAGE = "docs/recipes/payment.md"
SECRET = "shared"


class Provider:
    def __init__(self):
        self.charges, self.asked, self.answers = {}, threading.Event(), threading.Event()
        self.answers.set()

    def __call__(self, request, body):
        if request.command == "DELETE":
            del self.charges[request.path]
        else:
            self.charges[request.path] = body
            self.asked.set()
            self.answers.wait(PATIENCE)
        return 200, {}, {}


@pytest.fixture
def provider():
    return Provider()


@pytest.fixture
def recipe(install, serve, provider):
    hosts = {"ROOT_URLCONF": "checkout.urls", "ALLOWED_HOSTS": ["testserver"]}
    return install(PAYMENTS_URL=serve(provider), PAYMENTS_SECRET=SECRET, **hosts)


@pytest.fixture
def deliver(client):
    def deliver(reference, outcome, secret=SECRET):
        body = json.dumps({"id": f"message-{outcome}", "reference": reference, "outcome": outcome}).encode()
        headers = {"X-Signature": hmac.new(secret.encode(), body, "sha256").hexdigest()}
        return client.post("/payments/webhook/", body, "application/json", headers=headers).status_code

    client.handler.enforce_csrf_checks = True
    return deliver


def test_under_a_worker_an_early_and_repeated_webhook_pays_the_order_once(recipe, provider, deliver):
    order = recipe.models.Order.objects.create(cents=500)
    provider.answers.clear()
    run = recipe.workflows.start_payment(order)
    recipe.worker()
    assert provider.asked.wait(PATIENCE)
    [charge] = provider.charges.values()
    assert deliver(charge["reference"], "declined", secret="wrong") == 403
    assert [deliver(charge["reference"], "paid") for _ in range(2)] == [204, 204]
    provider.answers.set()

    assert run.wait(PATIENCE).status == "completed" and run.events.count() == 1
    order.refresh_from_db()
    assert order.status == "paid" and recipe.workflows.start_payment(order) == run
    assert list(provider.charges.values()) == [{"cents": 500, "reference": run.pk}]


@pytest.mark.parametrize("ending", ["declined", "timeout", "cancel"])
def test_any_other_ending_withdraws_the_charge(recipe, provider, deliver, time_out, ending):
    order = recipe.models.Order.objects.create(cents=500)
    run = recipe.workflows.start_payment(order)
    drain()
    assert run.steps.last().waits_for == "event" and len(provider.charges) == 1
    if ending == "declined":
        deliver(run.pk, "declined")
    elif ending == "cancel":
        cancel_workflow(run)
    time_out()
    assert run.wait(0).undo_status == "done" and not provider.charges
    assert {"declined": "was declined", "timeout": "WaitTimeout", "cancel": ""}[ending] in run.error

    assert deliver(run.pk, "paid") == deliver(run.pk + 1, "paid") == deliver("INV-7", "paid") == 204
    drain()
    order.refresh_from_db()
    assert order.status == "cancelled"

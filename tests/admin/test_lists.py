import pytest

from django_queuety import cancel_workflow
from django_queuety.admin import listing, search
from django_queuety.models import Worker
from tests.admin import flows
from tests.admin.flows import SECRET, finished
from tests.admin.pages import listed, page_of, text, url

pytestmark = pytest.mark.django_db

RUNS, STEPS, JOBS = (f"/admin/django_queuety/{model}/" for model in ("workflow", "step", "job"))


def test_a_row_tells_how_the_run_stands(admin_client, failed_run):
    done = finished(flows.indexer(), {"count": 3})
    waiting = flows.fan_out(queue="rare").dispatch({"items": [1, 2]})
    shown = text(admin_client.get(RUNS))
    assert f"{failed_run} failed fetch 10 of 10 branches ended 6 succeeded 4 failed winner #0 (first success)" in shown
    assert f"{done} completed publish step 3 of 3 3 succeeded winner #0" in shown
    assert f"{waiting} running each 0 of 2 branches ended No worker is serving the queue “rare”." in shown


def test_runs_are_filtered_and_searched(admin_client, failed_run):
    other = flows.fan_out().dispatch({"items": [1]}, idempotency_key="order-x", unique_key="nightly")
    for query, expected in [
        ({"status__exact": "failed"}, [failed_run]),
        ({"name": "fan"}, [other]),
        ({"name": "unknown"}, []),
        ({"created_at__gte": "2000-01-01 00:00Z"}, [other, failed_run]),
        ({"created_at__lt": "2000-01-01 00:00Z"}, []),
        ({"q": f"#{failed_run.pk}"}, [failed_run]),
        ({"q": str(failed_run)}, [failed_run]),
        ({"q": f"fan #{failed_run.pk}"}, []),
        ({"q": "INDEX_"}, [failed_run]),
        ({"q": "order-x"}, [other]),
        ({"q": "nightly"}, [other]),
        ({"q": "9" * 40}, []),
        ({"o": "1"}, [other, failed_run]),
        ({"o": "-1"}, [failed_run, other]),
    ]:
        assert listed(admin_client.get(RUNS, query)) == expected, query


def test_steps_and_jobs_are_filtered(admin_client, failed_run):
    race = finished(flows.fan_out(mode="first_success", concurrency=1), {"items": [1, 2, 3]})
    cancelled = cancel_workflow(flows.fan_out().dispatch({"items": [1]}))
    fetch = failed_run.steps.get(name="fetch")

    def names(address, **query):
        return [str(row) for row in listed(admin_client.get(address, query))]

    assert names(STEPS, run=failed_run.pk) == names(STEPS, q=str(failed_run))[::-1] == ["plan", "fetch"]
    assert names(STEPS, status__exact="failed") == names(STEPS, failures="some") == names(STEPS, q="fet") == ["fetch"]
    assert names(STEPS, run=failed_run.pk + 99) == names(JOBS, run=failed_run.pk + 99) == names(JOBS, step=10**15) == []
    assert names(JOBS, step=fetch.pk, status="failed") == ["fetch[1]", "fetch[2]", "fetch[4]", "fetch[7]"]
    assert names(JOBS, run=race.pk) == ["each[0]", "each[1]", "each[2]"]
    assert names(JOBS, status="superseded") == ["each[2]", "each[1]"]
    assert names(JOBS, status="cancelled", run=cancelled.pk) == ["each[0]"]
    assert names(JOBS, status="running") == names(JOBS, cause=1) == []
    [errors] = [spec for spec in admin_client.get(JOBS).context["cl"].filter_specs if spec.parameter_name == "cause"]
    assert [label.split()[0] for _, label in errors.lookup_choices] == ["TimeoutError", "ValueError"]
    assert names(JOBS, cause=errors.lookup_choices[1][0]) == ["fetch[2]"]


def test_branches_are_searched_by_item_or_index(admin_client):
    step = finished(flows.fan_out(), {"items": ["café", 'say "hi"', "100%", {"url": "Alpha"}]}).steps.get()
    for term, indexes in [("café", [0]), ('"hi"', [1]), ("%", [2]), ("alpha", [3]), ("3", [3]), ("none", [])]:
        assert [job.index for job in listed(admin_client.get(JOBS, {"step": step.pk, "q": term}))] == indexes, term


@pytest.mark.parametrize("limit", ["STRETCH", "MOST_MATCHES"])
@pytest.mark.parametrize("in_step", [True, False])
def test_a_long_search_goes_on_where_it_stopped(admin_client, failed_run, monkeypatch, limit, in_step):
    monkeypatch.setattr(search, limit, 3)
    scope = f"&step={failed_run.steps.get(name='fetch').pk}" if in_step else ""
    query, found = f"?q={SECRET}-page{scope}", []
    while query:
        response = admin_client.get(JOBS + query)
        assert len(listed(response)) <= 3
        found += [job.index for job in listed(response)]
        query = "".join(response.context["cl"].notes()).partition('href="')[2].partition('"')[0].replace("&amp;", "&")
    assert found == sorted(range(10), reverse=not in_step)


def test_counting_stops_early_yet_every_page_can_be_reached(admin_client, monkeypatch):
    monkeypatch.setattr(listing, "COUNT_AHEAD", 100)
    step = finished(flows.fan_out(), {"items": list(range(160))}).steps.get()
    assert "Counting stopped at 100." in text(admin_client.get(JOBS, {"step": step.pk}))
    last = admin_client.get(JOBS, {"step": step.pk, "p": 4})
    assert [job.index for job in listed(last)] == list(range(150, 160)) and "Counting stopped" not in text(last)


def test_a_wide_step_says_how_many_branches_have_no_row(admin_client):
    step = flows.fan_out().dispatch({"items": list(range(1200))}).steps.get()
    assert "1,200 branches have not started" in text(admin_client.get(JOBS, {"step": step.pk}))


@pytest.mark.parametrize("address", [RUNS, STEPS, JOBS])
def test_bad_parameters_never_cause_a_server_error(admin_client, failed_run, address):
    for name in ("q", "p", "o", "run", "step", "cause", "status", "name", "after", "status__exact", "created_at__lt"):
        for value in ("", "\0", "-1", "9" * 19, "²"):
            assert admin_client.get(address, {name: value}).status_code in (200, 302, 400), (name, value)
    for object_id in ("0", "x", "9" * 30):
        assert "It may have been deleted" in text(admin_client.get(f"{address}{object_id}/change/", follow=True))
    assert admin_client.get(f"{address}{'9' * 30}/live/").status_code == 404


def test_workers_show_their_queues_load_and_work(admin_client, worker, probe):
    assert "No worker is running" in text(admin_client.get(url("worker", "changelist")))
    run = flows.fan_out(flows.hold).dispatch({"items": [1, 2, 3]})
    worker("--queues", "default,mail", "--threads", 2, "--async-slots", 5)
    row = Worker.objects.get()
    flows.wait_for(run, succeeded=1, running=2)
    shown = text(admin_client.get(url("worker", "changelist")))
    assert (
        f"{row} live default, mail" in shown
        and " in hand 1 \N{MULTIPLICATION SIGN} (2 threads + 5 async)" in shown
        and " ago" in shown
    )
    assert f"{run} each 2" in text(admin_client.get(page_of(row)))
    assert [job.index for job in listed(admin_client.get(JOBS, {"status": "running"}))] == [2, 1]
    assert "Time left" in text(admin_client.get(page_of(run)))
    probe.open()
    run.wait(30)

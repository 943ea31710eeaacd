"""The admin in headless Chromium, with a real worker."""

from playwright.sync_api import expect

from tests.admin import flows, trees
from tests.admin.pages import page_of, url
from tests.support.waiting import wait_until


def test_an_operator_reads_the_cause_retries_and_sees_the_run_complete(browse, worker, probe):
    run = flows.fan_out(flows.fail_until_fixed, max_attempts=1, concurrency=1).dispatch({"items": list(range(8))})
    worker()
    assert run.wait(30).status == "failed"

    def script(page):
        page.goto(url("workflow", "changelist"))
        page.get_by_role("link", name=str(run)).click()
        cause = page.locator("#q-failures")
        expect(cause).to_contain_text("ConnectionError")
        expect(cause).to_contain_text("in fail_until_fixed")
        expect(cause.locator("pre")).to_be_visible()
        expect(cause.locator("pre")).to_contain_text("the mirror is down")

        probe.open("fixed")
        page.get_by_role("link", name="Retry workflow").click()
        expect(page.locator("#content")).to_contain_text("runs 1 failed and 4 missing branches, keeps 3 results")
        page.get_by_role("button", name="Retry workflow").click()
        expect(page.locator("#q-heading .q-badge")).to_have_text("completed")
        expect(page.locator("#q-failures, #btn-retry")).to_have_count(0)

    browse(script)
    assert [event["index"] for event in probe.events("ran")] == list(range(8))


def test_a_live_page_updates_in_place_and_then_stops_asking(browse, worker, probe):
    run = flows.fan_out(flows.hold).dispatch({"items": ["a", "b", "c"]})

    def script(page):
        page.goto(page_of(run))
        page.evaluate("window.sameDocument = true")
        expect(page.locator("#q-reason")).to_contain_text("No worker is serving the queue “default”.")
        page.locator("#state-1-toggle").click()

        probe.open("start")
        expect(page.locator(".q-counts .q-running dd")).to_have_text("2")
        expect(page.locator("#q-reason")).to_have_count(0)
        expect(page.locator("#state-1 pre")).to_be_visible()

        probe.open()
        expect(page.locator("#q-heading .q-badge")).to_have_text("completed")
        expect(page.locator("#q-state")).to_contain_text("each_results")
        expect(page.locator("#state-1 pre")).to_be_visible()
        expect(page.locator("#state-1-toggle")).to_be_focused()
        expect(page.locator("[data-live-url], #btn-pause")).to_have_count(0)
        assert page.evaluate("window.sameDocument")

    def start_worker_on_cue():
        wait_until(lambda: probe.is_open("start"))
        worker()

    browse(script, meanwhile=start_worker_on_cue)


def test_a_page_says_so_when_its_login_has_ended(browse):
    run = flows.fan_out().dispatch({"items": [1]})

    def script(page):
        page.goto(page_of(run))
        expect(page.locator("#q-offline")).to_be_hidden()
        page.context.clear_cookies()
        expect(page.locator("#q-offline")).to_be_visible()
        expect(page.locator("h1")).to_have_text(str(run))

    browse(script)


def test_long_values_do_not_widen_a_narrow_page(browse):
    run = flows.finished(flows.fan_out(flows.quote, max_attempts=1), {"items": ["x" * 900, flows.MARKUP]})
    step = run.steps.get()
    addresses = [page_of(row) for row in (run, step, step.jobs.first())]

    def script(page):
        for address in addresses:
            page.goto(address)
            expect(page.locator("#q-error")).to_contain_text("xxxx")
            assert page.evaluate("document.querySelector('#content').scrollWidth") <= 375

    browse(script, viewport={"width": 375, "height": 700})


def test_a_long_error_leaves_room_for_the_item_in_the_list_of_jobs(browse):
    def fail(count):
        return flows.finished(flows.fan_out(flows.quote, max_attempts=1), {"items": ["x" * count]})

    short, long = fail(26), fail(200)

    def script(page):
        page.goto(url("job", "changelist"))
        item = page.locator("tr", has_text=str(short)).locator(".field-branch_item code")
        expect(page.locator("#result_list")).to_contain_text(str(long))
        assert item.evaluate("code => code.getClientRects().length") == 1

    browse(script, viewport={"width": 1280, "height": 800})


def test_a_person_goes_down_to_a_child_approves_it_and_sees_its_parent_complete(browse, worker):
    run = trees.ingest().dispatch({"documents": ["ok", "ask"]})
    worker()

    def script(page):
        page.goto(page_of(run))
        page.locator(".q-children li", has_text="approve or reject").get_by_role("link", name="document #").click()
        expect(page.locator("#q-prompt")).to_have_text("Sign it?")
        page.get_by_role("link", name="Approve", exact=True).click()
        page.get_by_label("Comment").fill("Read it.\nÇa va.")
        assert page.evaluate("document.querySelector('#content').scrollWidth") <= 375
        page.get_by_role("button", name="Approve").click()
        page.locator("#q-facts").get_by_role("link", name=str(run)).click()
        expect(page.locator("#q-heading .q-badge")).to_have_text("completed")
        assert page.evaluate("document.querySelector('#content').scrollWidth") <= 375

    browse(script, viewport={"width": 375, "height": 700})
    assert run.children.order_by("pk").last().state["sign"]["comment"] == "Read it.\nÇa va."

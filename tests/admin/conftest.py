import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from django.contrib.auth.models import Permission, User
from django.test import Client
from playwright.sync_api import expect, sync_playwright

from tests.admin import flows
from tests.support.invariants import invariants  # noqa: F401
from tests.support.waiting import PATIENCE

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def staff(db):
    """`staff("view_workflow")` is a client logged in with these permissions and no others."""
    numbers = count()

    def log_in(*codenames, is_staff=True, **options):
        user = User.objects.create_user(f"user-{next(numbers)}", is_staff=is_staff)
        user.user_permissions.set([Permission.objects.get(codename=codename) for codename in codenames])
        client = Client(**options)
        client.force_login(user)
        return client

    return log_in


@pytest.fixture
def failed_run(db):
    """Ten branches: three timed out and one was refused."""
    return flows.finished(flows.indexer(), flows.BROKEN)


@pytest.fixture
def browse(live_server, admin_client):
    """`browse(script)` calls `script(page)` with headless Chromium, logged in as a superuser.

    The script has a thread of its own, because Django refuses queries in one where Playwright's loop runs.
    """
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "The browser tests need Chromium on PATH."
    cookie = {"name": "sessionid", "value": admin_client.cookies["sessionid"].value, "url": live_server.url}
    expect.set_options(timeout=PATIENCE * 1000)

    def drive(script, options):
        with (
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path=chromium, args=_QUIET) as browser,
        ):
            context = browser.new_context(base_url=live_server.url, **options)
            context.add_cookies([cookie])
            page, errors = context.new_page(), []
            page.on("pageerror", lambda error: errors.append(error))
            script(page)
            assert not errors

    def run(script, meanwhile=lambda: None, **options):
        with ThreadPoolExecutor(1) as thread:
            driving = thread.submit(drive, script, options)
            meanwhile()
            driving.result()

    return run

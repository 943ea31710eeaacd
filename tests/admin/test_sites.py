import pytest
from django.conf import settings
from django.contrib import admin

from tests.admin import flows
from tests.admin.pages import crawl, notices, url


@pytest.mark.urls("tests.admin.custom_site")
def test_everything_works_on_a_custom_site(admin_client):
    run = flows.finished(flows.indexer(), {"count": 2, "timeouts": [0]})
    pages = crawl(admin_client, url("workflow", "changelist", site="ops"), prefix="/ops/django_queuety/")
    retry = url("workflow", "retry", run.pk, site="ops")
    assert {response.status_code for response in pages.values()} == {200}
    assert f"{retry}?" in pages
    assert notices(admin_client.post(retry, follow=True)) == [f"Retried {run}."]


def test_the_app_and_its_reports_need_no_admin(manage):
    apps = [app for app in settings.INSTALLED_APPS if "admin" not in app]
    code = "import sys, django_queuety.reports.runs; assert 'django_queuety.admin' not in sys.modules"
    assert manage("shell", "-c", code, settings={"INSTALLED_APPS": apps}).wait() == 0


def test_the_system_checks_make_no_query():
    assert admin.site.check(None) == []

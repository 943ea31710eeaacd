"""The recipe, in a project and a database of its own, with the real django-tenants."""

import json

import psycopg
import pytest

from tests.support import docs
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.postgresql

PAGE = "docs/recipes/tenants.md"
SCHEMAS = ("acme", "globex")
ITEMS = [{"schema": schema, "customer": pk} for pk in range(1, 101) for schema in SCHEMAS]
NAMES = [f"{item['schema']} {item['customer']}" for item in ITEMS]

SET_UP = f"""
from django.core.management import call_command
from django_tenants.utils import schema_context
from billing.models import Customer
from tenants.models import Tenant

call_command("makemigrations", "tenants", "billing", verbosity=0)
call_command("migrate_schemas", "--shared", verbosity=0)
for schema in {SCHEMAS}:
    Tenant(schema_name=schema).save(verbosity=0)
    with schema_context(schema):
        Customer.objects.bulk_create(Customer(name=f"{{schema}} {{pk}}") for pk in range(1, 101))
"""
RUN = """
import json
from django.db import connection
from billing import workflows
from django_queuety import workflow
from django_queuety.testing import drain

connection.set_schema("acme")
flows = [workflows.charging, workflows.charging_async]
flows += [workflow("plain").for_each("customers", handler, "charged") for handler in (workflows.charge, workflows.look)]
runs = [flow.dispatch({{"customers": {items}}}) for flow in flows]
{drain}
assert connection.schema_name == "acme"
print(json.dumps([[result["output"] for result in run.wait(60).state["charged"]["results"]] for run in runs]))
"""
LOOK = """

def look(state, item, index):
    with connection.cursor() as cursor:
        cursor.execute("SHOW search_path")
        return f"{connection.schema_name} {cursor.fetchone()[0]}"
"""


@pytest.fixture
def site(tmp_path, postgres_server):
    """The options under which a command runs in the recipe's project."""
    (tmp_path / "saas").mkdir()
    (tmp_path / "saas/settings.py").write_text("from tests.settings import *\nROOT_URLCONF = None\n")
    docs.extract(PAGE, tmp_path)
    with (tmp_path / "billing/workflows.py").open("a") as source:
        source.write(LOOK)
    url = postgres_server.create_database(tmp_path.name.lower())
    return {"database_url": url, "env": {"PYTHONPATH": str(tmp_path), "DJANGO_SETTINGS_MODULE": "saas.settings"}}


def shell(manage, script, site):
    command = manage("shell", "--verbosity=0", "--command", script, **site)
    assert command.wait(2 * PATIENCE) == 0, command.log
    return command.log


def test_no_branch_reads_or_writes_another_tenants_rows(manage, worker, site):
    shell(manage, SET_UP, site)
    # With the second setting, django-tenants trusts the search path that it last set.
    workers = [worker(settings={"TENANT_LIMIT_SET_CALLS": limit}, **site) for limit in (False, True)]
    found = json.loads(shell(manage, RUN.format(items=ITEMS, drain=""), site))
    assert found == [NAMES] * 3 + [["public public"] * 200]
    assert [command.stop() for command in workers] == [0, 0]

    found = json.loads(shell(manage, RUN.format(items=ITEMS[:6], drain="drain()"), site))
    assert found == [NAMES[:6]] * 3 + [["public public"] * 6]

    with psycopg.connect(site["database_url"]) as database:
        assert database.execute("SELECT count(*) FROM django_queuety_attempt").fetchone() == (0,)
        for schema in SCHEMAS:
            rows = database.execute(
                f"SELECT customer_id, description, count(*) FROM {schema}.billing_charge GROUP BY 1, 2 ORDER BY 1"
            )
            assert rows.fetchall() == [(n, f"Subscription of {schema} {n}", 6 if n <= 3 else 3) for n in range(1, 101)]


def test_the_app_among_the_tenants_apps_is_an_error(manage, site, tmp_path):
    assert manage("check", **site).wait() == 0
    with (tmp_path / "saas/settings.py").open("a") as settings:
        settings.write("TENANT_APPS += ['django_queuety']\n")
    command = manage("check", **site)
    assert command.wait() == 1
    assert "django_queuety.E008" in command.log and "belongs in SHARED_APPS" in command.log

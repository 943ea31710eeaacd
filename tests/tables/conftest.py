import pytest
from django.apps import apps
from django.db import connection, models

from django_queuety.models import Workflow
from tests.support.databases import empty_database  # noqa: F401


@pytest.fixture
def links(transactional_db):
    """The manager of a project's model, which has a foreign key to runs for each `on_delete`."""

    def key(on_delete):
        return models.ForeignKey(Workflow, on_delete, null=True, related_name="+")

    class Link(models.Model):
        cascade, set_null, protect = key(models.CASCADE), key(models.SET_NULL), key(models.PROTECT)

        class Meta:
            app_label = apps.get_containing_app_config("tests.app").label

        def __str__(self):
            return f"Link {self.pk}"

    with connection.schema_editor() as editor:
        editor.create_model(Link)
    yield Link.objects
    with connection.schema_editor() as editor:
        editor.delete_model(Link)
    del apps.all_models[Link._meta.app_label]["link"]
    apps.clear_cache()

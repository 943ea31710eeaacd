"""Settings for the test process and for the commands that it starts.

QUEUETY_TEST_DB chooses the database. `conftest.py` fills in where it is, and `support/commands.py`
hands that and a test's overrides to a subprocess, as JSON in QUEUETY_TEST_SETTINGS.
"""

import json
import os

from django.core.exceptions import ImproperlyConfigured

from sample_site import web_settings

TEST_DB = os.environ.get("QUEUETY_TEST_DB", "sqlite")
_ENGINES = {"sqlite": "django.db.backends.sqlite3", "postgresql": "django.db.backends.postgresql"}
if TEST_DB not in _ENGINES:
    raise ImproperlyConfigured(f"QUEUETY_TEST_DB must be sqlite or postgresql, not {TEST_DB!r}.")

# Until conftest.py has made the database, this names nothing that could be opened.
DATABASES = {"default": {"ENGINE": _ENGINES[TEST_DB], "NAME": ""}}

SECRET_KEY = "only-for-tests"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "tests.app.urls"
STATIC_URL = "/static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]  # The default is slow by design.

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "admin_extra_buttons",
    "django_queuety",
    "tests.app",
]

MIDDLEWARE = web_settings.MIDDLEWARE
TEMPLATES = web_settings.TEMPLATES

globals().update(json.loads(os.environ.get("QUEUETY_TEST_SETTINGS", "{}")))
